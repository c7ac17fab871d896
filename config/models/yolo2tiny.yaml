version: 1
description: YOLOv2-tiny
license: public domain
family: darknet
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/yolov2-tiny.cfg
    sha256: 58e8f4390c8080a90a40f3b7ec5868ee9ae32519f3c08f57d104e494de04b34d
  weights:
    url:
      - https://data.pjreddie.com/files/yolov2-tiny.weights
      - https://github.com/hank-ai/darknet/releases/download/v2.0/yolov2-tiny.weights
      - https://pjreddie.com/media/files/yolov2-tiny.weights
    sha256: 16f4e870f1aed83f0089cb69bfda6b53cb7b2a4a01721be56eaf5c899dfac45f
labels: coco.names
input_size: 416x416
