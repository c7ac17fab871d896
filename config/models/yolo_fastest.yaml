version: 1
description: Yolo-Fastest 1.1
license: public domain
family: darknet
files:
  cfg:
    url: https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70/ModelZoo/yolo-fastest-1.1_coco/yolo-fastest-1.1.cfg
    sha256: f6df5775c1e862998cf69046eba9265be3ae84dfe8b2caab7529823f0795bf70
  weights:
    url: https://raw.githubusercontent.com/dog-qiuqiu/Yolo-Fastest/96a2900d163196c396e73f3fdab04ca4dd9a2f70/ModelZoo/yolo-fastest-1.1_coco/yolo-fastest-1.1.weights
    sha256: 1c445c42bbd6df63edea2cc69f99667b5650d663ca11e34b116240740cd42890
labels: coco.names
input_size: 320x320
