"""One result of the matrix, and the limits that it is held to."""

from dataclasses import dataclass, field
from typing import Any

from tkdnn_ros.tools.shared.agreement import Agreement
from tkdnn_ros.tools.shared.junit import Case


@dataclass(frozen=True)
class Tolerance:
    """The limits that one precision is held to."""

    tensor_error: float
    unmatched: float
    """The share of boxes, on either side, that may have no partner."""
    iou: float
    """For the likeness of masks, keypoints and maps too."""
    score_drift: float


TOLERANCES = {
    "fp32": Tolerance(tensor_error=0.001, unmatched=0.01, iou=0.995, score_drift=0.001),
    "fp16": Tolerance(tensor_error=0.03, unmatched=0.05, iou=0.97, score_drift=0.01),
    "int8": Tolerance(tensor_error=0.4, unmatched=0.15, iou=0.85, score_drift=0.07),
}


@dataclass
class Cell:
    """What came of one model, in one precision and at one batch size."""

    model: str
    precision: str
    batch: int
    failures: list[str] = field(default_factory=list)
    skipped: str = ""
    notes: list[str] = field(default_factory=list)
    tensor_error: float | None = None
    batch_error: float | None = None
    agreement: Agreement | None = None
    engine_ms: float | None = None
    identity: dict[str, str] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.failures:
            return "fail"
        return "skipped" if self.skipped else "pass"

    @property
    def reason(self) -> str:
        return "; ".join(self.failures) or self.skipped

    def to_json(self) -> dict[str, Any]:
        plain = ("model", "precision", "batch", "status", "reason", "notes", "tensor_error", "batch_error", "engine_ms")
        agreement: dict[str, Any] = {"boxes": None}
        if self.agreement:
            agreement["map" if self.agreement.is_of_maps else "boxes"] = self.agreement.to_json()
        return {**{name: getattr(self, name) for name in plain}, **agreement, "identity": self.identity}

    def to_junit(self) -> Case:
        return Case(self.model, f"{self.precision} batch {self.batch}", "; ".join(self.failures), self.skipped)
