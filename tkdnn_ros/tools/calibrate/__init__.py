"""INT8 scales from unlabelled frames, and the layers that must stay in float.

The goal is here so that `tkdnn --help` can state it without importing numpy.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Goal:
    """When enough layers are in float."""

    max_loss: float
    """What must be met, however many layers it takes."""
    aim: float
    """What is worth more layers, while `int8_share` of the arithmetic stays in INT8."""
    int8_share: float = 0.7

    def is_met(self, loss: float, share_with_one_more: float) -> bool:
        return loss <= self.aim or (loss <= self.max_loss and share_with_one_more < self.int8_share)


# In a very small network the loss levels off just above the aim, and chasing it would leave little in INT8.
DEFAULT_GOAL = Goal(max_loss=0.1, aim=0.04)
