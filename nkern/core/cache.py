"""Compiled kernels on disk. A missing, damaged or unwritable cache costs a compilation and nothing else."""

import contextlib
import functools
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size
_MOST_BYTES = 512 << 20  # For each target: several thousand kernels.
_OURS = re.compile(r"[0-9a-f]{40}(\.[0-9a-f]{16})?")  # An entry or a draft. The folder may hold a user's files too.
_IMPORT = re.compile(r"^ *from (nkern[\w.]*) import (\([^)]*\)|[^#\n]*)", re.MULTILINE)

_room: dict[Path, int] = {}
"""The bytes that this process may add to a folder before it measures that again."""
_watchers: list[Callable[[], None]] = []


def folder() -> Path:
    named = os.path.expanduser(os.environ.get("NKERN_CACHE_DIR", ""))
    return Path(named or platformdirs.user_cache_dir("nkern", appauthor=False))


def entry(target: str, modules: Iterable[str], *key: object) -> Path:
    """The file for the kernel that `key` describes, as built from the present source of `modules`."""
    return folder() / target / hashlib.sha256(repr((_source_digest(frozenset(modules)), key)).encode()).hexdigest()[:40]


def load(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as used. Many file systems keep no time of access.
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if _digest(path, code) == digest else None


@contextlib.contextmanager
def watched(watcher: Callable[[], None]) -> Iterator[None]:
    """Call `watcher` for each kernel that is compiled in the block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def save(path: Path, code: bytes) -> None:
    for watcher in _watchers:
        watcher()
    stored, draft = _digest(path, code) + code, path.with_suffix(f".{secrets.token_hex(8)}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _make_room(path.parent, len(stored))
        try:
            draft.write_bytes(stored)
            draft.replace(path)  # Another process sees the whole file or none of it.
        finally:
            draft.unlink(missing_ok=True)


def _make_room(parent: Path, nbytes: int) -> None:
    """Remove the entries that were used longest ago. Room is made for many more, so that few saves list the folder.

    There is no lock: a process that finds its entry gone compiles it again.
    """
    if _room.get(parent, 0) < nbytes:
        _room[parent] = max(_MOST_BYTES // 16, nbytes)
        total = _room[parent]
        for _, size, name in sorted(_listing(parent), reverse=True):
            if (total := total + size) > _MOST_BYTES:
                with contextlib.suppress(OSError):
                    os.unlink(name)
    _room[parent] -= nbytes


def _listing(parent: Path) -> Iterator[tuple[int, int, str]]:
    """When each entry was last used, its size and its path."""
    with os.scandir(parent) as files:
        for file in files:
            if _OURS.fullmatch(file.name):
                with contextlib.suppress(OSError):
                    yield file.stat().st_mtime_ns, file.stat().st_size, file.path


def _digest(path: Path, code: bytes) -> bytes:
    """Of the name too: a sound kernel under another's name would misread its arguments."""
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache
def _source_digest(modules: frozenset[str]) -> str:
    """Of these modules and all of nkern's that they import, found without importing any."""
    found, fresh = set(), set(modules)
    while fresh:
        found |= fresh
        fresh = {name for module in fresh for name in _scanned(module)[1]} - found
    return hashlib.sha256(b"".join(_scanned(module)[0] for module in sorted(found))).hexdigest()


@functools.cache
def _scanned(module: str) -> tuple[bytes, list[str]]:
    """A module's digest, and the modules that it imports."""
    source = _file(module).read_text(encoding="utf-8")
    imported = []
    for parent, names in _IMPORT.findall(source):
        is_module = _file(parent).exists()
        imported += [parent] if is_module else [f"{parent}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
    return hashlib.sha256(source.encode()).digest(), imported


def _file(module: str) -> Path:
    return Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py")
