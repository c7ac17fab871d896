version: 1
description: YOLOv3
license: public domain
family: darknet
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/yolov3.cfg
    sha256: 370c7b08d2350fd105a79af9b106c02217d659cd2a5c1e8319a65fa4ced610fa
  weights:
    url:
      - https://data.pjreddie.com/files/yolov3.weights
      - https://github.com/hank-ai/darknet/releases/download/v2.0/yolov3.weights
      - https://pjreddie.com/media/files/yolov3.weights
    sha256: 523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297
labels: coco.names
input_size: 416x416
