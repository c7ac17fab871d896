"""What the matplotlib charts share."""

from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.system.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def literal(text: str) -> str:
    """Escapes a text for matplotlib, which reads a formula between dollar signs."""
    return text.replace("$", r"\$")


def save(figure: "Figure", path: Path) -> None:
    """Writes the figure in the format that the path's suffix names."""
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=130)
