version: 1
description: YOLOv4-tiny
license: public domain
family: darknet
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/yolov4-tiny.cfg
    sha256: f858e3724962eedf3ac44e3b6cb3f0c3d9ed067c306bb831f539c578b924c90e
  weights:
    url: https://github.com/AlexeyAB/darknet/releases/download/darknet_yolo_v4_pre/yolov4-tiny.weights
    sha256: cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87
labels: coco.names
input_size: 416x416
