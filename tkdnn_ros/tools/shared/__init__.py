"""Helpers that several of the tools use."""
