"""Files from Hugging Face, by way of its own client and cache."""

import re
from pathlib import Path


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._pinned: dict[str, str] = {}
        """To the commit of the first file. The rest then match it, and come from the cache with no request."""

    def __str__(self) -> str:
        return self.name

    def find(self, file: str) -> Path | None:
        """None if the repository has no such file."""
        try:
            return self.fetch(file)
        except FileNotFoundError:
            return None

    def fetch(self, file: str) -> Path:
        try:
            import huggingface_hub
        except ImportError as error:
            raise ImportError(f"fetching {file} from {self} needs a package: pip install huggingface_hub") from error
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, **self._pinned))
        except Exception as error:  # Its errors and those of its HTTP client share no base.
            # Offline, the client cannot tell a file that is absent from one that it has not fetched yet.
            is_absent = type(error).__name__.endswith("EntryNotFoundError") and (
                self._pinned or not type(error).__name__.startswith("Local")
            )
            reason = " ".join(str(error).split())
            kind = FileNotFoundError if is_absent else OSError
            raise kind(f"cannot fetch {file} from the Hugging Face repository {self}: {reason}") from error
        if commit := re.search(r"/snapshots/([0-9a-f]{40})/", path.as_posix()):
            self._pinned = {"revision": commit[1]}
        return path

    def fetch_parts(self, file: str) -> Path:
        """With the later parts of a split GGUF file."""
        path = self.fetch(file)
        if split := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", file):
            for number in range(2, int(split[2]) + 1):
                self.fetch(f"{split[1]}-{number:05}-of-{split[2]}.gguf")
        return path
