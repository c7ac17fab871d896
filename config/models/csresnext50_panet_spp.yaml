version: 1
description: CSResNeXt50 with PANet and SPP
license: public domain
family: darknet
# No weights are published with a hash to check them by: give them with the weights option.
files:
  cfg:
    url: https://raw.githubusercontent.com/AlexeyAB/darknet/59596d7880f6504768df41d6daa586f5cb2b932f/cfg/csresnext50-panet-spp-original-optimal.cfg
    sha256: c73a898daae777676d3da7450d2ac1ad24a0bcfc6696e23b6b49b0a1bdd97aa0
labels: coco.names
input_size: 416x416
