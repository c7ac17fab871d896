"""CenterNet, on ResNet-101 or DLA-34."""
