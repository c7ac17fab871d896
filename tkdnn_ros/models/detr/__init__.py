"""DETR with a ResNet backbone, built from the safetensors that `transformers` saves."""
