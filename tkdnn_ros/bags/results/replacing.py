"""Decides what `--overwrite` may replace with a bag."""

from contextlib import suppress
from pathlib import Path

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.provenance import KEY, read_embedded_record
from tkdnn_ros.bags.storage import METADATA, Metadata, read_metadata
from tkdnn_ros.errors import TkdnnError


def refuse_input(path: Path, source: Bag) -> None:
    """Refuses a path that is the recording, or holds any of it, by whatever link either is named."""
    held = [path, *path.iterdir()] if path.is_dir() else [path]
    inputs = [each for each in (source.path, source.path / METADATA, *source.files) if each.exists()]
    if any(entry.exists() and entry.samefile(each) for entry in held for each in inputs):
        raise TkdnnError(f"{path} holds the recording that is being read. Choose another output.")


def refuse_all_but_one_bag(path: Path) -> None:
    """Refuses all but an empty folder, an earlier output of ours, or one whole bag as its metadata lists it."""
    objection = _objection_to_folder(path) if path.is_dir() else _objection_to_file(path)
    if objection:
        raise TkdnnError(f"{path} {objection}, so it is not overwritten. Choose another output, or remove it yourself.")


def _objection_to_folder(folder: Path) -> str:
    entries = set(folder.iterdir())
    if not entries:
        return ""
    metadata = _metadata_of(folder)
    if metadata is None:
        return f"has no {METADATA} to show that it is one bag, and may hold more than a bag"
    listed = {folder / METADATA, *metadata.files}
    if others := sorted(entry.name for entry in entries if entry not in listed or entry.is_dir()):
        return f"holds more than a bag, such as {others[0]}"
    if entries != listed and KEY not in metadata.custom_data:
        return f"lacks files that its {METADATA} lists"
    return ""


def _objection_to_file(file: Path) -> str:
    metadata = _metadata_of(file.parent)
    if metadata and file in metadata.files:
        return f"is a part of the bag {file.parent}"
    return "" if file.is_file() and read_embedded_record(file) else "is no earlier output of tkdnn_ros"


def _metadata_of(folder: Path) -> Metadata | None:
    with suppress(TkdnnError):
        return read_metadata(folder)
    return None
