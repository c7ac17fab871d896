version: 1
description: YOLOX-S
license: Apache-2.0
family: yolox
files:
  onnx:
    url:
      - https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_s.onnx
      - hf://opencv/object_detection_yolox/object_detection_yolox_2022nov.onnx
    sha256: c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063
labels: coco.names
input_size: 640x640
