version: 1
description: CSResNeXt50-PANet-SPP
license: GPL-2.0 (cfg)
family: darknet
# No download of the weights is pinned: give them with the weights option.
files:
  cfg:
    url: https://raw.githubusercontent.com/ceccocats/tkDNN/c95c2dbfbc12357ad26b041637a295a94d861c2e/tests/darknet/cfg/csresnext50-panet-spp.cfg
    sha256: 4cb71adea9ec9689c82e6f204c0a5598e6b9a0ab1f8340b1a2c61b7d41fb7be5
labels: coco.names
input_size: 416x416
