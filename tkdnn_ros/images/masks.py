"""Instance masks, kept as one bit a pixel around each object until someone asks for them.

In an image of instances, the value k stands for mask k - 1, and 0 for none.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tkdnn_ros.images.maps import runs_of

WORD_BITS = 32
Flags = NDArray[np.bool_]


class Patch(NamedTuple):
    """The part of the frame in which one mask can be true."""

    left: int
    top: int
    words: NDArray[np.uint32]
    """Bit `x % 32` of `words[x // 32, y]` is a pixel of the upright view, as the GPU writes it."""
    columns: int
    rotate: int = 0
    """The view's turn, which `pixels` undoes."""

    @classmethod
    def of(cls, pixels: Flags, left: int = 0, top: int = 0) -> "Patch":
        """Packs the pixels whose first one lies at this place in the frame."""
        rows, columns = pixels.shape
        packed = np.zeros((rows, -(-columns // WORD_BITS) * 4), np.uint8)
        packed[:, : -(-columns // 8)] = np.packbits(pixels, axis=1, bitorder="little")
        return cls(left, top, packed.view(np.uint32).T, columns)

    @classmethod
    def union(cls, patches: Sequence["Patch"]) -> "Patch":
        """One patch that is true wherever any of these is."""
        left = min(each.left for each in patches)
        top = min(each.top for each in patches)
        bottom, right = (max(each.place[axis].stop for each in patches) for axis in (0, 1))
        pixels = np.zeros((bottom - top, right - left), bool)
        for each in patches:
            pixels[each._replace(left=each.left - left, top=each.top - top).place] |= each.pixels()
        return cls.of(pixels, left, top)

    @property
    def place(self) -> tuple[slice, slice]:
        """Its rows and columns in the frame: `image[patch.place][patch.pixels()]` is the object."""
        size = (self.words.shape[1], self.columns)
        height, width = size[::-1] if self.rotate % 180 else size
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def pixels(self) -> Flags:
        """Whether each pixel of `place` shows the object."""
        packed = np.ascontiguousarray(self.words.T).view(np.uint8)
        upright = np.unpackbits(packed, axis=1, count=self.columns, bitorder="little")
        return np.rot90(upright, self.rotate // 90).view(bool)


class Masks:
    """A frame's masks. They read as booleans of the shape (boxes, height, width).

    `masks[0]` unpacks one and `numpy.asarray(masks)` all of them. `patches` spares the pixels far from an object.
    """

    def __init__(self, patches: Iterable[Patch], height: int, width: int) -> None:
        self.patches = tuple(patches)
        self.shape = (len(self.patches), height, width)

    def __len__(self) -> int:
        return len(self.patches)

    def __iter__(self) -> Iterator[Flags]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        rows = np.arange(len(self))[index]
        if rows.ndim:
            return Masks((self.patches[row] for row in rows), *self.shape[1:])
        return np.asarray(self[rows[None]])[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        masks = np.zeros(self.shape, dtype or bool)
        for mask, patch in zip(masks, self.patches, strict=True):
            mask[patch.place] = patch.pixels()
        return masks

    def __repr__(self) -> str:
        return f"Masks(shape={self.shape})"


def coco_rles(masks: Masks) -> list[dict[str, Any]]:
    """Each mask in COCO's run-length form, with the counts as text, which JSON can hold."""
    from pycocotools.mask import frPyObjects

    _, height, width = masks.shape
    runs = [{"size": [height, width], "counts": _run_lengths(patch, height, width)} for patch in masks.patches]
    packed = frPyObjects(runs, height, width) if runs else []
    return [{"size": [height, width], "counts": each["counts"].decode()} for each in packed]


def _run_lengths(patch: Patch, height: int, width: int) -> list[int]:
    """The lengths of the false and the true runs in turn, down the frame's columns. It reads only the patch."""
    pixels = patch.pixels()
    columns = np.zeros((pixels.shape[1], len(pixels) + 2), bool)
    columns[:, 1:-1] = pixels.T
    column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), len(pixels) + 1)
    # A run that goes on in the next column ends and starts at the same place.
    edges, times = np.unique((patch.left + column) * height + patch.top + row, return_counts=True)
    edges = edges[(times == 1) & (edges < height * width)]
    return np.diff(edges, prepend=0, append=height * width).tolist()


def painted(masks: Masks, values: NDArray[Any], elsewhere: int) -> NDArray[Any]:
    """An image with each mask's value on its pixels. Where masks overlap, the earlier one shows."""
    image = np.full(masks.shape[1:], elsewhere, values.dtype)
    for patch, value in zip(masks.patches[::-1], values[::-1], strict=True):
        np.copyto(image[patch.place], value, where=patch.pixels())
    return image


def instances_of(masks: Masks) -> NDArray[np.uint16]:
    """The image of the masks' numbers."""
    return painted(masks, np.arange(1, len(masks) + 1, dtype=np.uint16), 0)


def masks_of(instances: NDArray[np.uint16], count: int) -> Masks:
    """What such an image shows of each of its `count` masks. One that is wholly covered is empty."""
    starts, lengths, (numbers,) = runs_of(instances)
    rows, lefts = np.divmod(starts, instances.shape[1])
    order = np.argsort(numbers, kind="stable")  # a mask's first run is then in its top row
    present, firsts = np.unique(numbers[order], return_index=True)
    edges = (
        np.minimum.reduceat(lefts[order], firsts),
        rows[order[firsts]],
        np.maximum.reduceat((lefts + lengths)[order], firsts),
        np.maximum.reduceat(rows[order], firsts) + 1,
    )
    patches = [Patch.of(np.zeros((0, 0), bool))] * count
    for number, left, top, right, bottom in np.column_stack([present, *edges]).tolist():
        if number:
            patches[number - 1] = Patch.of(instances[top:bottom, left:right] == number, left, top)
    return Masks(patches, *instances.shape)
