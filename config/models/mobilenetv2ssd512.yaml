version: 1
description: MobileNetV2-SSD-Lite
license: as your weights
family: ssd
# No download of the weights is pinned: give them with the weights option.
labels: coco.names
input_size: 512x512
