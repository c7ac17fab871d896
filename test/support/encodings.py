"""A BGR picture in each encoding, written from the encodings' definitions and not from the product's tables."""

import cv2
import numpy as np

from tkdnn_ros.frame import Frame
from tkdnn_ros.system.files import photographs_dir

PACKED = {"bgr8": "bgr", "rgb8": "rgb", "bgra8": "bgra", "rgba8": "rgba", "8UC3": "bgr", "8UC4": "bgra"}
PACKED |= {name.replace("8", "16"): order for name, order in PACKED.items()}
GREY = ("mono8", "8UC1", "mono16")
BAYER = tuple(f"bayer_{pattern}{bits}" for pattern in ("rggb", "bggr", "gbrg", "grbg") for bits in (8, 16))
YUV422 = {"yuv422": "uyvy", "uyvy": "uyvy", "yuv422_yuy2": "yuyv", "yuyv": "yuyv"}
PLANAR = ("nv12", "nv21", "nv24")
ALL = (*PACKED, *GREY, *BAYER, *YUV422, *PLANAR)


def encode(bgr, encoding, padding=0, big_endian=False):
    """The fields of a `sensor_msgs/Image`, with `padding` bytes of noise after each row."""
    height, width = bgr.shape[:2]
    planes = _planes(bgr, encoding, big_endian)
    noise = np.random.default_rng(0)
    rows = [plane.reshape(len(plane), -1) for plane in planes]
    # NV24's chroma rows are twice as long as its luma rows, and so is their padding.
    pads = [noise.integers(0, 256, (len(part), padding * part.shape[1] // rows[0].shape[1]), np.uint8) for part in rows]
    return {
        "data": b"".join(np.hstack(pair).tobytes() for pair in zip(rows, pads, strict=True)),
        "width": width,
        "height": height,
        "step": rows[0].shape[1] + padding,
        "encoding": encoding,
        "is_bigendian": int(big_endian),
    }


def _planes(bgr, encoding, big_endian):
    if "16" in encoding and encoding != "mono16":
        (narrow,) = _planes(bgr, encoding.replace("16", "8"), big_endian)
        # Off by up to half a level, so that the two bytes differ and their order matters.
        wide = narrow.astype(int) * 257 + np.random.default_rng(0).integers(-128, 129, narrow.shape)
        return [wide.clip(0, 65535).astype(">u2" if big_endian else "<u2", order="C").view(np.uint8)]
    channel = dict(zip("bgr", bgr.transpose(2, 0, 1), strict=True), a=np.full(bgr.shape[:2], 77, np.uint8))
    b, g, r = (channel[name].astype(float) for name in "bgr")
    grey = 0.299 * r + 0.587 * g + 0.114 * b
    if encoding in PACKED:
        return [np.dstack([channel[name] for name in PACKED[encoding]])]
    if encoding == "mono16":
        return [np.rint(grey * 257).astype(">u2" if big_endian else "<u2", order="C").view(np.uint8)]
    if encoding in GREY:
        return [np.rint(grey).astype(np.uint8)]
    if encoding in BAYER:
        mosaic = np.empty(bgr.shape[:2], np.uint8)
        for site, name in enumerate(encoding[6:10]):
            mosaic[site // 2 :: 2, site % 2 :: 2] = channel[name][site // 2 :: 2, site % 2 :: 2]
        return [mosaic]
    # BT.601, limited range.
    levels = (16 + grey * 219 / 255, 128 + (b - grey) / 1.772 * 224 / 255, 128 + (r - grey) / 1.402 * 224 / 255)
    y, u, v = (np.rint(level).astype(np.uint8) for level in levels)
    if encoding in YUV422:
        lumas = [y[:, 0::2], y[:, 1::2]]
        chroma = {"u": u[:, 0::2], "v": v[:, 0::2]}
        return [np.dstack([lumas.pop(0) if name == "y" else chroma[name] for name in YUV422[encoding]])]
    every = 1 if encoding == "nv24" else 2
    return [y, np.dstack([v, u] if encoding == "nv21" else [u, v])[::every, ::every]]


WIDE = [name for name in ALL if "16" in name]


def filling(encoding, bits, big_endian=False):
    """A photograph in a 16-bit encoding, from a camera that fills only its lowest `bits`. Alpha fills them all."""
    photograph = cv2.resize(cv2.imread(str(photographs_dir() / "coffee.jpg")), (150, 100))
    (levels,) = _planes(photograph, encoding.replace("16", "8"), False)
    samples = levels.astype(np.uint16).reshape(100, 150, -1) << bits - 8
    samples[..., 3:] = 65535
    data = samples.astype(">u2" if big_endian else "<u2", order="C")
    return Frame.from_buffer(data, 150, 100, data[0].nbytes, encoding, big_endian)
