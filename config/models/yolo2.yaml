version: 1
description: YOLOv2
license: GPL-2.0 (cfg)
family: darknet
# No download of the weights is pinned: give them with the weights option.
files:
  cfg:
    url: https://raw.githubusercontent.com/ceccocats/tkDNN/c95c2dbfbc12357ad26b041637a295a94d861c2e/tests/darknet/cfg/yolo2.cfg
    sha256: b9f781127e7ba13768972ffd8bbbbce3d72f41258d7028238c9400b9e7d81619
labels: coco.names
input_size: 608x608
