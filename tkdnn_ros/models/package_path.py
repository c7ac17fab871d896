"""`package://NAME/PATH`, resolved through the ament index without importing ROS."""

import os
from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import share_dir


def resolve_path(written: str | Path, folder: Path | None = None) -> Path:
    """A `package://` URL as a path. Any other path is taken from `folder`, or else from the working directory."""
    path = Path(written).expanduser()
    if path.parts[:1] != ("package:",):
        return folder / path if folder else path
    package, *inside = path.parts[1:] or ("",)
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        if Path(prefix, "share/ament_index/resource_index/packages", package).is_file():
            return Path(prefix, "share", package, *inside)
    if package == "tkdnn_ros":
        return share_dir().joinpath(*inside)
    raise TkdnnError(
        f"package://{'/'.join(path.parts[1:])}: the package {package!r} is not on AMENT_PREFIX_PATH. "
        "Build it, and source its workspace's install/setup.bash."
    )
