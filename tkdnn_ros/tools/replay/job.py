"""What a replay is asked to do, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.results.replacing import refuse_all_but_one_bag, refuse_input
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.system.staging import Guard, Staging, refuse_to_replace
from tkdnn_ros.tools.replay.video import check_video_name, refuse_all_but_our_video


@dataclass(frozen=True)
class Job:
    """A recording, the part of it to run, and where the results go."""

    bag: Path
    output: Path
    cameras: Sequence[str] = ()
    """Image topics; empty for all."""
    camera_names: Sequence[str] = ()
    window: Window = WHOLE
    with_images: bool = False
    video: Path | None = None
    overwrite: bool = False
    node: str = DEFAULT_NODE
    """The full name of the node whose parameters are used."""
    as_node: bool = False
    """Whether the results get that node's topics, for the cameras in its parameters."""


@dataclass
class CameraSummary:
    """What became of one camera's frames."""

    topic: str
    frames: int = 0
    boxes: int = 0
    skipped: int = 0
    """Bad frames."""
    skip_reason: str = ""
    located: int = 0
    """The frames that gave objects in metres."""


@dataclass(frozen=True)
class Summary:
    """What a replay did."""

    output: Path
    identity: dict[str, str]
    cameras: dict[str, CameraSummary]
    frames: int
    seconds: float
    """From the end of start-up, which includes loading the model, until the output is on disk."""
    fps: float
    warnings: list[str]
    damage: list[str]
    """Those of the warnings that mean lost messages."""


def staged(job: Job, bag: Bag, staging: Staging) -> Job:
    """The job, with the scratch paths of its outputs. It refuses a place where writing would lose something."""

    def guard(if_overwriting: Guard) -> Guard:
        def check(path: Path) -> None:
            refuse_input(path, bag)
            (if_overwriting if job.overwrite else refuse_to_replace)(path)

        return check

    if job.video:
        check_video_name(job.video)
        if job.video.resolve().is_relative_to(job.output.resolve()):
            raise TkdnnError(f"the video {job.video} would be part of the bag {job.output}. Put it beside the bag.")
    output = staging.add(job.output, guard(refuse_all_but_one_bag))
    return replace(job, output=output, video=job.video and staging.add(job.video, guard(refuse_all_but_our_video)))
