"""Finds by trial how an export's input is normalised, where neither the file nor its family settles that.

Under the wrong normalisation a model still finds a large, well-lit object, but loses dim, pale and small ones.
So each usual input is tried on such views of the package's photographs, whose subjects' places are known.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.models.head import Tensor
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.system.files import photographs_dir

UNIT = "RGB from 0 to 1"
IMAGENET = "RGB with ImageNet's mean and std"

INPUTS: dict[str, dict[str, Any]] = {
    UNIT: {"channels": "rgb", "scale": 1 / 255, "mean": (0.0,), "std": (1.0,)},
    IMAGENET: {"channels": "rgb", "scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "RGB from -1 to 1": {"channels": "rgb", "scale": 1.0, "mean": (127.0,), "std": (128.0,)},
    "RGB from 0 to 255": {"channels": "rgb", "scale": 1.0, "mean": (0.0,), "std": (1.0,)},
    "BGR from 0 to 255": {"channels": "bgr", "scale": 1.0, "mean": (0.0,), "std": (1.0,)},
}
"""Fields of `Preprocess`, by the name that messages give them."""

_SUBJECTS = {
    "astronaut.jpg": {"person": (0.04, 0.03, 0.71, 1.0), "face": (0.35, 0.13, 0.53, 0.35)},
    "chelsea.jpg": {"cat": (0.0, 0.0, 0.9, 1.0)},
    "coffee.jpg": {"cup": (0.28, 0.04, 0.69, 0.75)},
}
"""Their corners, in fractions of the photograph."""
_TILES = 4
_SAME_BOX = 0.5
_RECOGNISED = 0.4
"""The least margin of a subject that a model knows."""
_CLEAR_LEAD = 1.15
_FAINT = 0.05

Image = NDArray[np.uint8]


@dataclass(frozen=True)
class Predictions:
    """Every row of a head, for one image."""

    xyxy: Tensor
    score: Tensor
    """Of the row's best class."""
    channel: Tensor
    factors: tuple[float, float]
    """The lowest and the highest of all scores and objectness values."""

    def candidates(self, subject: str) -> set[float]:
        """The channels that may be the subject's: any, since a box in its place is evidence enough."""
        return set(self.channel[self.score > _FAINT].tolist())

    @np.errstate(all="ignore")
    def margin(self, channel: float, places: NDArray[np.float64]) -> float:
        """The class's score on the subject, less its best score elsewhere. A saturated model is sure of everything."""
        rows = (self.channel == channel) & (self.score > _FAINT)
        boxes = self.xyxy[rows, None]
        scores = self.score[rows, None]
        sides = np.minimum(boxes[..., 2:], places[:, 2:]) - np.maximum(boxes[..., :2], places[:, :2])
        shared = sides.clip(0).prod(2)
        areas = (boxes[..., 2:] - boxes[..., :2]).prod(2)
        overlap = shared / (areas + (places[:, 2:] - places[:, :2]).prod(1) - shared)
        on_subject = np.where(overlap > _SAME_BOX, scores, 0).max(axis=0, initial=0).mean()
        elsewhere = scores[overlap.max(axis=1) < _SAME_BOX / 2].max(initial=0)
        return max(float(on_subject - elsewhere), 0.0)


@dataclass(frozen=True)
class Segmentation:
    """A semantic model's class for each pixel of the input, for one image."""

    class_map: Image
    labels: Sequence[str]

    def candidates(self, subject: str) -> set[float]:
        """Only the class of the subject's name, since a model gives some class to what it does not know."""
        return {class_id for class_id, label in enumerate(self.labels) if label.lower() == subject}

    def margin(self, class_id: float, places: NDArray[np.float64]) -> float:
        """The class's share of the subject's box, less its share of the rest."""
        is_inside = np.zeros(self.class_map.shape, bool)
        for left, top, right, bottom in places.round().astype(int):
            is_inside[top:bottom, left:right] = True
        has_class = self.class_map == class_id
        return max(float(has_class[is_inside].mean() - has_class[~is_inside].mean()), 0.0)


Predict = Callable[[Sequence[Image], Preprocess], Sequence[Predictions | Segmentation]]
"""Stretches BGR images to the input, and runs the model on them."""


def with_input(preprocess: Preprocess, name: str) -> Preprocess:
    """The preprocessing with one of `INPUTS`. A network of one channel stays grey."""
    changed = replace(preprocess, **INPUTS[name])
    if preprocess.channels == "gray":
        return replace(changed, channels="gray", mean=changed.mean[:1], std=changed.std[:1])
    return changed


def best_inputs(predict: Predict, preprocess: Preprocess, names: Sequence[str]) -> list[str]:
    """Those of these `INPUTS` that no other one clearly beats. None, if the model knows no subject under any."""
    by_recipe = {repr(with_input(preprocess, name).recipe()): name for name in names}  # grey has no RGB and BGR
    margins = {name: _margins(predict, with_input(preprocess, name)) for name in by_recipe.values()}
    is_known = np.max(list(margins.values()), axis=0) >= _RECOGNISED
    if not is_known.any():
        return []
    merits = {name: each[is_known].mean() for name, each in margins.items()}
    return [name for name, merit in merits.items() if merit * _CLEAR_LEAD >= max(merits.values())]


def _margins(predict: Predict, preprocess: Preprocess) -> NDArray[np.float64]:
    """For each subject, how well it is found over all views, as the class that suits it best."""
    size = (preprocess.width, preprocess.height)
    views = [view for file in _SUBJECTS for view in _views(cv2.imread(str(photographs_dir() / file)), size)]
    results = iter(predict([image for image, _ in views], preprocess))
    tile_counts = [tiles for _, tiles in views[: len(views) // len(_SUBJECTS)]]
    margins = []
    for subjects in _SUBJECTS.values():
        found = [(next(results), tiles) for tiles in tile_counts]
        for name, corners in subjects.items():
            channels = {channel for each, _ in found for channel in each.candidates(name)}
            by_class = [
                np.mean([each.margin(channel, _places(corners, tiles, size)) for each, tiles in found])
                for channel in channels
            ]
            margins.append(max(by_class, default=0.0))
    return np.array(margins)


def _views(photograph: Any, size: tuple[int, int]) -> list[tuple[Image, int]]:
    """The photograph as it is, dim, pale, and small in a mosaic. Each comes with its number of tiles a side."""
    dim = photograph // 4
    small = cv2.resize(photograph, (-(-size[0] // _TILES), -(-size[1] // _TILES)), interpolation=cv2.INTER_AREA)
    return [(photograph, 1), (dim, 1), (dim + 192, 1), (np.tile(small, (_TILES, _TILES, 1)), _TILES)]


def _places(subject: Sequence[float], tiles: int, size: tuple[int, int]) -> NDArray[np.float64]:
    """The subject's box in each tile, in the input's pixels."""
    corners = np.array([(column, row) * 2 for row, column in np.ndindex(tiles, tiles)])
    return np.asarray((corners + np.array(subject)) / tiles * np.tile(size, 2))
