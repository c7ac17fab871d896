"""Reads the messages that place boxes in metres. Whatever is wrong with one is a `GeometryError`."""
