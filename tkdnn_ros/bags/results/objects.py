"""The lists of objects in metres that a bag of results holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ObjectList:
    """What `compare` needs of one `vision_msgs/Detection3DArray`."""

    frame_id: str
    ids: list[str]
    class_name: list[str]
    position: NDArray[np.float64]


def object_list_of(array: Any) -> ObjectList:
    """Reads a decoded message."""
    best = (max(each.results, key=lambda result: result.hypothesis.score, default=None) for each in array.detections)
    centres = [each.bbox.center.position for each in array.detections]
    return ObjectList(
        array.header.frame_id,
        [each.id for each in array.detections],
        [result.hypothesis.class_id if result else "" for result in best],
        np.array([(centre.x, centre.y, centre.z) for centre in centres], np.float64).reshape(-1, 3),
    )
