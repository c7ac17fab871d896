"""Where the installed `config/`, `launch/` and `engines/` are."""

from pathlib import Path
from xml.etree import ElementTree

from tkdnn_ros.errors import TkdnnError


def share_dir() -> Path:
    """The checkout, or `share/tkdnn_ros` under the prefix that colcon or pip installed to."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package.parent, *(prefix / "share" / "tkdnn_ros" for prefix in package.parents)):
        if (folder / "package.xml").is_file():
            return folder
    raise TkdnnError(f"share/tkdnn_ros is in no folder above {package}. Install tkdnn_ros again.")


def package_version() -> str:
    """The version of tkdnn_ros, as `package.xml` has it."""
    return ElementTree.parse(share_dir() / "package.xml").findtext("version", "")


def photographs_dir() -> Path:
    """A few real images, for commands that are given none."""
    return share_dir() / "config" / "photographs"
