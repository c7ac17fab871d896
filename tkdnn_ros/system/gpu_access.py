"""Finds out what keeps a process on a Jetson from the GPU."""

import grp
import os
from pathlib import Path

_JOIN = (
    "Run `sudo usermod -aG {groups} $USER` and log in again; a service needs `SupplementaryGroups=`, "
    "and a container `--group-add`."
)


def why_no_gpu(root: Path = Path("/")) -> str:
    """The likely cause and its fix, in whole sentences."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides it. Unset that."
    memory = root / "dev/nvmap"  # which CUDA opens first
    if memory.exists() and not os.access(memory, os.R_OK | os.W_OK):
        group = _group_of(memory)
        return f"/dev/nvmap is for the group {group}, and this user is not in it. {_JOIN.format(groups=group)}"
    if not memory.exists() and any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv")):
        return "This container was not given the GPU. Start it with `--runtime nvidia`."
    return (
        f"The user must be in the groups video and render. {_JOIN.format(groups='video,render')} "
        "A container also needs `--runtime nvidia`."
    )


def _group_of(path: Path) -> str:
    number = path.stat().st_gid
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:  # a container may not know the host's groups
        return str(number)
