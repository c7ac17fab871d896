"""The work behind the command line's verbs, as functions that return data."""
