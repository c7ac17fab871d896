"""Darknet: a cfg and its weights."""
