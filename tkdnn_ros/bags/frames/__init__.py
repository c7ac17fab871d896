"""The camera frames in a bag: which topics hold them, and how they are read and decoded."""
