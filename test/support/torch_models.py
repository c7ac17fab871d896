"""SSD-Lite and CenterNet in PyTorch, on torchvision's and timm's backbones, with an exporter of tkDNN's folders.

They share no code with the product.
"""

import itertools
import math

import timm
import torch
import torchvision
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual

from support.exported import save


def separable(channels, filters):
    depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
    return nn.Sequential(depthwise, nn.BatchNorm2d(channels), nn.ReLU6(), nn.Conv2d(channels, filters, 1))


def flat(module):
    return nn.Sequential(*(part for part in module.modules() if not list(part.children())))


class SsdLite(nn.Module):
    def __init__(self, classes):
        super().__init__()
        first, *blocks, last = torchvision.models.mobilenet_v2().features
        extras = [(1280, 512, 0.2), (512, 256, 0.25), (256, 256, 0.5), (256, 64, 0.25)]
        self.base_net = nn.Sequential(first, *blocks, last)
        self.extras = nn.ModuleList(InvertedResidual(inside, outside, 2, ratio) for inside, outside, ratio in extras)
        for block in (*blocks, *self.extras):
            block.conv = flat(block.conv)  # numbered as in pytorch-ssd
        self.classification_headers, self.regression_headers = (
            nn.ModuleList(
                [*(separable(width, 6 * values) for width in (576, 1280, 512, 256, 256)), nn.Conv2d(64, 6 * values, 1)]
            )
            for values in (classes + 1, 4)
        )

    def debugged(self):
        kinds = ("classification_headers", "regression_headers")
        return [f"{kind}.{level}" for kind in kinds for level in range(6)]

    def forward(self, images):
        early = self.base_net[:14](images)
        maps = [self.base_net[14].conv[:3](early), self.base_net[14:](early)]
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return tuple(
            torch.cat(
                [
                    header(source).permute(0, 2, 3, 1).reshape(source.shape[0], -1, header(source).shape[1] // 6)
                    for header, source in zip(headers, maps, strict=True)
                ],
                1,
            )
            for headers in (self.classification_headers, self.regression_headers)
        )


class DecodingSsdLite(nn.Module):
    """Scores and normalised corners, as pytorch-ssd gives them for inference."""

    def __init__(self, network, side):
        super().__init__()
        self.network = network
        priors = []
        for level, step in enumerate((16, 32, 64, 100, 150, 300)):
            small, large = 60 + 45 * level, 105 + 45 * level
            shapes = [(small, small), (math.sqrt(small * large),) * 2]
            shapes += [(small * ratio**0.5, small / ratio**0.5) for ratio in (2, 1 / 2, 3, 1 / 3)]
            cells = range(math.ceil(side / 16 / 2**level))
            priors += [
                ((x + 0.5) * step, (y + 0.5) * step, *shape) for y, x, shape in itertools.product(cells, cells, shapes)
            ]
        self.register_buffer("priors", (torch.tensor(priors) / side).clamp(0, 1))

    def forward(self, images):
        logits, locations = self.network(images)
        centre = self.priors[:, :2] + 0.1 * locations[..., :2] * self.priors[:, 2:]
        size = self.priors[:, 2:] * (0.2 * locations[..., 2:]).exp()
        return logits.softmax(2), torch.cat([centre - size / 2, centre + size / 2], 2)


class Dcn(nn.Conv2d):
    def __init__(self, channels, filters):
        super().__init__(channels, filters, 3, padding=1)
        self.conv_offset_mask = nn.Conv2d(channels, 27, 3, padding=1)

    def forward(self, source):
        offsets, mask = self.conv_offset_mask(source).split([18, 9], 1)
        return torchvision.ops.deform_conv2d(source, offsets, self.weight, self.bias, padding=1, mask=mask.sigmoid())


class DcnBlock(nn.Sequential):
    def __init__(self, channels, filters):
        super().__init__()
        self.conv, self.norm, self.relu = Dcn(channels, filters), nn.BatchNorm2d(filters), nn.ReLU()


class Ida(nn.Module):
    def __init__(self, filters, inputs):
        """`inputs` holds the channels and the enlargement of each map after the first."""
        super().__init__()
        for number, (channels, factor) in enumerate(inputs, start=1):
            enlarge = nn.ConvTranspose2d(filters, filters, 2 * factor, factor, factor // 2, groups=filters, bias=False)
            self.add_module(f"proj_{number}", DcnBlock(channels, filters))
            self.add_module(f"up_{number}", enlarge)
            self.add_module(f"node_{number}", DcnBlock(filters, filters))

    def forward(self, maps, first):
        """In place, from `maps[first]` on."""
        for number in range(1, len(maps) - first):
            project, enlarge, node = (self.get_submodule(f"{kind}_{number}") for kind in ("proj", "up", "node"))
            maps[first + number] = node(enlarge(project(maps[first + number])) + maps[first + number - 1])
        return maps[-1]


class CenterNet(nn.Module):
    def add_branches(self, hidden, classes):
        for name, filters in (("hm", classes), ("wh", 2), ("reg", 2)):
            self.add_module(
                name, nn.Sequential(nn.Conv2d(64, hidden, 3, padding=1), nn.ReLU(), nn.Conv2d(hidden, filters, 1))
            )
        nn.init.constant_(self.wh[2].bias, 8)

    def debugged(self):
        return ["hm", "wh", "reg"]

    def forward(self, images):
        features = self.features(images)
        return self.hm(features), self.wh(features), self.reg(features)


class DlaCenterNet(CenterNet):
    def __init__(self, classes):
        super().__init__()
        self.base = timm.create_model("dla34", num_classes=0)
        self.dla_up = nn.ModuleDict(
            {"ida_0": Ida(256, [(512, 2)]), "ida_1": Ida(128, [(256, 2)] * 2), "ida_2": Ida(64, [(128, 2)] * 3)}
        )
        self.ida_up = Ida(64, [(128, 2), (256, 4)])
        self.add_branches(256, classes)

    def features(self, images):
        maps = [self.base.base_layer(images)]
        for level in range(6):
            maps.append(self.base.get_submodule(f"level{level}")(maps[-1]))
        maps = maps[3:]
        results = [ida(maps, 2 - number) for number, ida in enumerate(self.dla_up.values())]
        return self.ida_up(results[::-1], 0)


class ResNetCenterNet(CenterNet):
    def __init__(self, classes, depth=101, convolution=Dcn):
        super().__init__()
        backbone = torchvision.models.get_model(f"resnet{depth}")
        for name, part in list(backbone.named_children())[:-2]:
            self.add_module(name, part)
        steps = []
        for channels, filters in itertools.pairwise((backbone.fc.in_features, 256, 128, 64)):
            enlarge = nn.ConvTranspose2d(filters, filters, 4, 2, 1, bias=False)
            for part in (convolution(channels, filters), enlarge):
                steps += [part, nn.BatchNorm2d(filters), nn.ReLU()]
        self.deconv_layers = nn.Sequential(*steps)
        self.add_branches(64, classes)

    def features(self, images):
        return nn.Sequential(*list(self.children())[:-3])(images)


def seeded(make, images):
    """A network whose batch norms have random gains and shifts, and the statistics of `images`."""
    torch.manual_seed(0)
    network = make().requires_grad_(False)
    for name, part in network.named_modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
            part.weight.uniform_(0.5, 2).mul_(0.2 if name.endswith("bn3") else 1)
            part.bias.uniform_(0, 2)
    network.train()(images)
    return network.eval()


def export(network, images, folder):
    """A file for each convolution, with the batch norm after it; and the debug tensors of one input."""
    files, current = {}, None
    for name, part in network.named_modules():
        if isinstance(part, nn.Conv2d | nn.ConvTranspose2d):
            files[name] = [part.weight, *([] if part.bias is None else [part.bias])]
            if ".up_" in name:
                files[name].append(torch.zeros(part.out_channels))
            current = current if name.endswith("offset_mask") else name
        elif isinstance(part, nn.BatchNorm2d):
            files[current] += [part.bias, part.weight, part.running_mean, part.running_var]
    for name, parts in files.items():
        save(folder / "layers" / f"{name.replace('.', '-')}.bin", *(part.numpy() for part in parts))

    def keep(name):
        return lambda _, __, output: save(folder / "debug" / f"{name.replace('.', '-')}.bin", output.numpy())

    hooks = [network.get_submodule(name).register_forward_hook(keep(name)) for name in network.debugged()]
    network(images)
    save(folder / "debug" / "input.bin", images.numpy())
    for hook in hooks:
        hook.remove()
    return folder / "layers"
