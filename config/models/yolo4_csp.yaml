version: 1
description: Scaled-YOLOv4 (CSP)
license: public domain
family: darknet
# No download of the weights is pinned: give them with the weights option.
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/yolov4-csp.cfg
    sha256: 768acad80dee117ff72aa5c3912ee6641fc19ee86ffdb5c04bb5d7a64105996f
labels: coco.names
input_size: 512x512
