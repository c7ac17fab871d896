version: 1
description: DETR, ResNet-50
license: Apache-2.0
family: detr
files:
  weights:
    url: hf://facebook/detr-resnet-50/model.safetensors
    sha256: 830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81
    name: detr-resnet-50.safetensors
labels: coco.names
input_size: 640x480
defaults:
  threshold: 0.7  # DETR's softmax scores run high
