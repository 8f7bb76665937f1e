"""Compiled kernels on disk. A missing, damaged or unwritable cache costs a compilation and nothing else."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    named = os.path.expanduser(os.environ.get("NKERN_CACHE_DIR", ""))
    return Path(named or platformdirs.user_cache_dir("nkern", appauthor=False))


def entry(target: str, *key: object) -> Path:
    """The file for the kernel that `key` describes, as built from the present source of `target`."""
    return folder() / target / hashlib.sha256(repr((_source_digest(target), key)).encode()).hexdigest()[:40]


def load(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if _digest(path, code) == digest else None


def save(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that another process sees the whole file or none of it.
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_bytes(_digest(path, code) + code)
            draft.replace(path)


def _digest(path: Path, code: bytes) -> bytes:
    """Of the name too: a sound kernel under another's name would misread its arguments."""
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache
def _source_digest(target: str) -> str:
    package = Path(__file__).parent
    shared = [*(package / "jit").rglob("*.py"), *(package / f"{name}.py" for name in ("tasks", "products", "scans"))]
    sources = sorted([*(package / target).rglob("*.py"), *shared])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
