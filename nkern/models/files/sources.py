"""From what a user names to a `Source`."""

import os
import re
from pathlib import Path
from typing import Any

from nkern.errors import kind_of
from nkern.models.files import folders, gguf, saved
from nkern.models.files.checkpoints import Checkpoint
from nkern.models.files.hub import Repository
from nkern.models.files.tensors import Source

Place = Path | Repository

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[/:](.+))?")
_SAFETENSORS = b"\0\0\0\0{"  # The high half of the length of its header, and the start of that.
_SUFFIXES = ".gguf", ".safetensors", ".pth", ".st", ".bin", ".json", ".txt"


def named(name: Any) -> Source:
    return at(located(name))


def located(name: Any) -> Place:
    """A file is fetched at once. A slip in a local path is not taken for a name on Hugging Face."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"load: source is {kind_of(name)}, expected a path or a name on Hugging Face")
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    match = _ON_THE_HUB.fullmatch(name) if isinstance(name, str) else None
    if not match or Path(path.parts[0]).exists() or match[1].endswith(_SUFFIXES):
        raise FileNotFoundError(
            f"{name} does not exist, expected a file, a folder, or OWNER/REPOSITORY[/FILE] on Hugging Face"
        )
    return Repository(match[1]).fetch_parts(match[2]) if match[2] else Repository(match[1])


def at(place: Place, for_text: bool = False) -> Source:
    if isinstance(place, Repository) or place.is_dir():
        return folders.source_of(place, needs_config=not for_text)
    source = of_file(str(place))
    is_bare = source.kind == "rwkv" and not any(name.startswith("blocks.") for name in source.open())
    if is_bare and place.with_name("config.json").exists():
        raise ValueError(f"load: {place} is only a part of a model, expected its folder")
    return source


def of_file(path: str) -> Source:
    start = _start(path)
    if start.startswith(b"GGUF") or (path.endswith(".gguf") and not start.endswith(_SAFETENSORS)):
        return gguf.source_of(path)
    checkpoint = Checkpoint(path)
    if saved.VERSION_KEY in (metadata := checkpoint.metadata()):
        return saved.source_of(path, metadata)
    return Source(path, "rwkv", {}, lambda: checkpoint)


def holds_a_model(place: Path) -> bool:
    """As against a vocabulary, which is text."""
    if place.is_dir():
        return True
    return (start := _start(str(place))).startswith(b"GGUF") or start.endswith(_SAFETENSORS)


def _start(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(9)
