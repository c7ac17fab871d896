"""Counts the frames of a recording that could not be looked at, or not be placed in metres."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.pipeline.offline import Moment

log = logging.getLogger(__name__)


class Shortfalls:
    """What went wrong, by camera and cause."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}
        self._located: set[str] = set()
        self._has_scene = False
        self._rejections: dict[str, str] = {}

    def noting(self, moments: Iterable[Moment]) -> Iterator[Moment]:
        """Passes the moments on, and counts them."""
        for moment in moments:
            camera = moment.result.sample.camera.name
            if moment.result.located:
                self._located.add(camera)
            self._has_scene |= moment.result.scene is not None
            if problem := moment.result.problem:
                self._counts[camera, problem.cause] += 1
                self._first.setdefault((camera, problem.cause), str(problem))
            if moment.result.rejection:
                self._rejections.setdefault(camera, f"Camera {camera}: {moment.result.rejection}")
            yield moment

    def report(self) -> None:
        """Warns of each cause. Raises `TkdnnError` if a view did not fit, or no frame of a camera was placed."""
        failures = []
        for (camera, cause), count in self._counts.items():
            line = f"Camera {camera}, in {count} frames: {self._first[camera, cause]}"
            if camera in self._located:
                log.warning("%s", line)
            else:
                failures.append(line)
        if self._rejections:
            raise TkdnnError(
                "\n".join(["some frames gave no result. The others are complete.", *self._rejections.values()])
            )
        if self._located and not self._has_scene and not failures:
            raise TkdnnError(
                "the boxes are complete, but there are no objects, since the required cameras never all looked at one "
                "time. Check that each has frames, or set camera.NAME.required to false."
            )
        if failures:
            raise TkdnnError("\n".join(["the boxes are complete, but a camera gave no objects at all.", *failures]))
