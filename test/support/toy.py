"""A real Darknet model whose answers are known by construction, and pictures for it.

It cuts a picture into 8x8 cells, and reports each cell that is pure red, green or blue, with the cell as its box.
"""

import struct

import numpy as np

GRID = 8
CELL = 8
LABELS = ("red", "green", "blue")
BGR = {"red": (0, 0, 255), "green": (0, 255, 0), "blue": (255, 0, 0)}

CFG = f"""[net]
width={GRID * CELL}
height={GRID * CELL}
channels=3

[convolutional]
filters=8
size={CELL}
stride={CELL}
activation=linear

[yolo]
mask=0
anchors={CELL},{CELL}
classes=3
num=1
"""


def write_model(folder, name="toy"):
    """Writes NAME.cfg, .weights and .names, and returns the cfg's path."""
    # Each filter weighs a cell's mean red, green and blue: x, y, w, h, objectness, three classes.
    colour_weights = np.zeros((8, 3))
    colour_weights[4] = 12
    colour_weights[5:] = 24 * np.eye(3) - 12
    bias = np.array([0, 0, 0, 0, -8, -8, -8, -8])
    kernel = np.broadcast_to(colour_weights[:, :, None, None] / CELL**2, (8, 3, CELL, CELL))
    values = np.concatenate([bias, kernel.ravel()]).astype("<f4")
    (folder / f"{name}.weights").write_bytes(struct.pack("<3iq", 0, 2, 0, 0) + values.tobytes())
    (folder / f"{name}.names").write_text("\n".join(LABELS) + "\n")
    (folder / f"{name}.cfg").write_text(CFG)
    return folder / f"{name}.cfg"


def box(column, row, width=320, height=240):
    return [column * width / GRID, row * height / GRID, (column + 1) * width / GRID, (row + 1) * height / GRID]


def picture(*squares, width=320, height=240):
    """A black BGR picture with a filled cell for each (colour, column, row)."""
    image = np.zeros((height, width, 3), np.uint8)
    for colour, column, row in squares:
        x1, y1, x2, y2 = map(round, box(column, row, width, height))
        image[y1:y2, x1:x2] = BGR[colour]
    return image
