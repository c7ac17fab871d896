"""Checks the machine. It imports none of what it checks, so it works where that is broken."""
