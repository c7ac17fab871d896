"""Runs the pipeline on cameras that do not wait: which frames are taken, which form a batch, and on which threads."""
