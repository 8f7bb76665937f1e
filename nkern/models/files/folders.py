"""Folders as transformers saves them, here or on Hugging Face. Only JSON, templates and tensors are read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nkern.models.files.checkpoints import Checkpoint
from nkern.models.files.hub import Repository
from nkern.models.files.tensors import Source, Tensors

_TEXT = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json",
    "chat_template.jinja", "chat_template.json",
)  # fmt: skip
_WEIGHTS = "model.safetensors", "pytorch_model.bin"

Find = Callable[[str], Path | None]


def source_of(folder: Path | Repository, needs_config: bool = True) -> Source:
    def find(file: str) -> Path | None:
        if isinstance(folder, Repository):
            return folder.find(file)
        return folder / file if (folder / file).is_file() else None

    if not (config := find("config.json")) and needs_config:
        raise FileNotFoundError(f"load: {folder} has no config.json, expected a model's folder, or name a file in it")
    settings = parsed(config.read_bytes(), f"the config.json of {folder}") if config else {}
    text = {file: path.read_bytes() for file in _TEXT if (path := find(file))}
    return Source(str(folder), "transformers", settings, lambda: _tensors(find, str(folder)), text)


def parsed(data: bytes, name: str) -> dict[str, Any]:
    """A JSON object, in any of Unicode's encodings."""

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if twice := [key for key, value in pairs if found[key] is not value and found[key] != value]:
            raise ValueError(f"{twice[0]!r} has two values")
        return found

    try:
        found = json.loads(data, object_pairs_hook=members)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"load: {name} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"load: {name} holds {found!r:.40}, expected an object")
    return found


def _tensors(find: Find, folder: str) -> Tensors:
    for file in _WEIGHTS:
        if whole := find(file):
            return Checkpoint(str(whole))
        if index := find(f"{file}.index.json"):
            return _Shards(parsed(index.read_bytes(), f"the {index.name} of {folder}").get("weight_map"), find, folder)
    raise FileNotFoundError(f"load: {folder} has no weights, expected model.safetensors or an index of its shards")


class _Shards(Tensors):
    def __init__(self, index: Any, find: Find, folder: str) -> None:
        if not (isinstance(index, dict) and all(isinstance(file, str) for file in index.values())):
            raise ValueError(f"load: the index of {folder} has no weight_map, expected a file for each tensor")
        self._shards: dict[str, Checkpoint] = {}
        for file in sorted(set(index.values())):
            if Path(file).name != file:
                raise ValueError(f"load: the index of {folder} names {file!r}, expected a file in that folder")
            if not (path := find(file)):
                raise FileNotFoundError(f"load: {folder} lacks {file}, which its index names")
            shard = Checkpoint(str(path))
            if twice := shard.keys() & self._shards.keys():
                raise ValueError(f"load: {folder} has the tensor {min(twice)} in {file} and in another shard")
            self._shards |= dict.fromkeys(shard, shard)
        self.shapes = {name: shard.shapes[name] for name, shard in self._shards.items()}
        self._last: Checkpoint | None = None

    def __getitem__(self, name: str) -> Any:
        if self._last is not None and self._last is not self._shards[name]:
            self._last.release()
        self._last = self._shards[name]
        return self._last[name]
