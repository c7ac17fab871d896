"""Plays bags and frames into a running detector, for `replay.launch.py` and the demo."""
