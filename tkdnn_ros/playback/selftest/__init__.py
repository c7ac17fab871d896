"""Tries the whole path from frames to published boxes on this machine, with no download and no test data."""
