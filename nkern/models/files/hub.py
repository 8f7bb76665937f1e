"""Files from Hugging Face, by way of its own client and cache."""

import re
from pathlib import Path
from typing import Any


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._pinned: dict[str, str] = {}
        """To the commit of the first file. The rest then match it, and come from the cache with no request."""

    def __str__(self) -> str:
        return self.name

    def find(self, file: str) -> Path | None:
        """None if the repository has no such file."""
        client = self._client(file)
        if self._pinned and not isinstance(client.try_to_load_from_cache(self.name, file, **self._pinned), str | None):
            return None  # The client has noted that.
        try:
            return self.fetch(file)
        except OSError as error:
            cause = error.__cause__
            kind, response = type(cause).__name__, getattr(cause and cause.__cause__, "response", None)
            if kind in ("EntryNotFoundError", "RemoteEntryNotFoundError"):  # Its name in old releases, and in new.
                return None
            # It has the same error for a lost connection and for a mirror's plain 404. Offline, what is not in the
            # cache is taken to be absent, as by transformers.
            if kind == "LocalEntryNotFoundError" and (
                getattr(response, "status_code", None) == 404 or (self._pinned and client.constants.HF_HUB_OFFLINE)
            ):
                return None
            raise

    def fetch(self, file: str) -> Path:
        client = self._client(file)
        try:
            path = Path(client.hf_hub_download(self.name, file, **self._pinned))
        except Exception as error:  # Its errors and those of its HTTP client share no base.
            reason = " ".join(str(error).split())
            raise OSError(f"cannot fetch {file} from the Hugging Face repository {self}: {reason}") from error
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

    def _client(self, file: str) -> Any:
        try:
            import huggingface_hub
        except ImportError as error:
            raise ImportError(f"fetching {file} from {self} needs a package: pip install huggingface_hub") from error
        return huggingface_hub
