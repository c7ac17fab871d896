version: 1
description: YOLOv3-tiny
license: public domain
family: darknet
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/yolov3-tiny.cfg
    sha256: 84eb7a675ef87c906019ff5a6e0effe275d175adb75100dcb47f0727917dc2c7
  weights:
    url:
      - https://data.pjreddie.com/files/yolov3-tiny.weights
      - https://github.com/hank-ai/darknet/releases/download/v2.0/yolov3-tiny.weights
      - https://pjreddie.com/media/files/yolov3-tiny.weights
    sha256: dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c
labels: coco.names
input_size: 416x416
