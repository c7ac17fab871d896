"""Speed: the engine alone, and the whole pipeline around it."""
