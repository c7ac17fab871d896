"""What a stage is, and what it works on: a batch of results."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from tkdnn_ros.backends.interface import Upload
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import BadFrameError, GeometryError
from tkdnn_ros.frame_source import InputFrame
from tkdnn_ros.perception.appearance import EmbeddingRequest
from tkdnn_ros.perception.objects import LocatedBoxes, Scene, StampedObjects
from tkdnn_ros.pipeline.freshness import Freshness
from tkdnn_ros.pipeline.settings import CameraConfig, PipelineConfig

if TYPE_CHECKING:  # a plain detector need not wait for Numba
    from tkdnn_ros.pipeline.geometry import Geometry

_ID_BLOCK = 100_000


class Latency(NamedTuple):
    """How long a frame took to get through, as `~/NAME/timing` reports it, in the order of `encode_timing`."""

    total_ms: float
    queue_ms: float = 0.0
    age_ms: float = math.nan
    dropped: int = 0
    condition: str = ""
    """A key of `stages.FIXES`, or nothing for a good frame."""


@dataclass(slots=True, eq=False)
class FrameResult:
    """A frame, and what the pipeline has made of it so far."""

    frame: InputFrame
    config: CameraConfig
    """Its camera's, as when the frame was submitted."""
    detections: Detections
    size: tuple[int, int] = (0, 0)
    """The image's width and height."""
    rejection: BadFrameError | None = None
    """Why its camera's crop or mask does not fit. It then passes no stage, and has no outputs."""
    upload: Upload | None = None
    """With a second model, until the early stages are done with it: its pixels on the GPU."""

    # From the runner
    latency: Latency | None = None
    """Only live, since a recorded frame's wait says nothing about the detector."""
    deadline: float = -math.inf
    """Until when a late stage may hold it back, on the batch's clock."""
    keeps_image: bool = True
    """Whether its pixels are needed after the stages."""

    # From the stages
    condition: str = ""
    """Why its image shows nothing of the scene, if so: a key of `stages.FIXES`."""
    unchanged_s: float = 0.0
    """For how long its camera's pixels have stayed the same."""
    all_boxes: Detections | None = None
    """Its boxes with those that `classes` leaves out, where they are needed as obstacles."""
    embedding_request: EmbeddingRequest | None = None
    """With `reid_model`: the boxes whose appearance its tracker wants to know."""
    camera_info: bytes | None = None
    """Beside depth in metres: the newest CameraInfo of its camera, as CDR."""
    located: LocatedBoxes | None = None
    """With `locate`: where its boxes are, if the frame was usable."""
    problem: GeometryError | None = None
    """Why it is not usable, or what it falls short in."""


@dataclass(slots=True)
class Batch:
    """Results that pass the stages together. Each camera's are in order."""

    results: list[FrameResult]
    clock: Callable[[], float]
    """The runner's, which is that of each frame's `time`."""
    coming: Sequence[FrameResult] = ()
    """For the late stages: frames that they will get soon, whose boxes may not be known yet. Each is told of once."""
    objects: StampedObjects | None = None
    """What all cameras have found, if each required one has just looked."""
    scene: Scene | None = None
    """The same with the obstacles, from `after_objects` on."""
    withheld: GeometryError | None = None
    """Why a scene that was due is not there."""


class Stage:
    """One step of the pipeline. It gets the batches in order, on one thread.

    A late stage, which comes after the boxes are out, may take results out of a batch and put them into a later one,
    until their `deadline`. It then also gets empty batches, whenever it is worth trying again.
    """

    outlasts_model = False
    """Whether it goes on when a reload brings a model with other classes. If not, it is made anew."""
    holds_engine = False
    """Whether it uses the detector's engines, so that any reload makes it anew."""

    def process(self, batch: Batch) -> None:
        """Adds to the batch's results, or changes them."""
        raise NotImplementedError

    def after_boxes(self, batch: Batch) -> None:
        """For an early stage: the work that the boxes need not wait for. It comes before the next batch's `process`."""

    def after_objects(self, batch: Batch) -> None:
        """For a late stage: the work that the objects need not wait for. It comes before the next batch's `process`."""

    def work_ahead(self) -> float:
        """For an early stage: does a short piece of the next `process` while no batch is due. That may never be.

        Returns the seconds until there can be another piece, or infinity if there is none.
        """
        return math.inf

    def deadline(self) -> float:
        """The earliest deadline of the results that it holds back."""
        return math.inf

    def prepare(self, detector: Detector) -> None:
        """Gets ready for a model, while another's results may still come. Raises `TkdnnError` to refuse it."""


class Ids:
    """Numbers that are never given out twice.

    Tracks and objects take blocks in turn, so that neither's ids depend on how far the other's thread has got.
    """

    def __init__(self) -> None:
        self.tracks = _blocks_of_ids(0)
        self.objects = _blocks_of_ids(1)


def _blocks_of_ids(first: int) -> Iterator[int]:
    for block in itertools.count(first, 2):
        yield from range(block * _ID_BLOCK + 1, (block + 1) * _ID_BLOCK + 1)


class StageContext(NamedTuple):
    """What stages are made from. An option that can change is read from each result's `config` instead."""

    config: PipelineConfig
    detector: Detector
    ids: Ids
    geometry: "Geometry | None"
    """With tracks, objects, or depth in metres."""
    freshness: Freshness | None
    """With `locate`."""
