"""Programs that play frames into a running detector node: the bag player and the demo."""
