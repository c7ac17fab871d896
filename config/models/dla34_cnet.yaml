version: 1
description: CenterNet, DLA-34
license: as your weights
family: centernet
# No download of the weights is pinned: give them with the weights option.
labels: coco.names
input_size: 512x512
