version: 1
description: YOLOv4x-mish
license: public domain
family: darknet
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/yolov4x-mish.cfg
    sha256: c26cdc3a9761c9876044665f07a9af1b98724b37ba318ec750195031dd81b802
  weights:
    url: https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v4_pre/yolov4x-mish.weights
    sha1: a6f2879af2241de2e9730d317a55db6afd0af00b
labels: coco.names
input_size: 640x640
