"""Bags that hold a detector's results: writing them, reading them, and the record of what made them."""
