"""A model behind a URL, for libraries that read its config and tokenizer only from a local folder."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from fstload._checkpoint import Checkpoint
from fstload._errors import CheckpointError, UsageError
from fstload._options import Paths, make_plan

_URL = re.compile(r"\s*[A-Za-z0-9+]+://")
_WEB_URL = re.compile(r"\s*(https?://)(?:[^/?#]*@)?([^?#]*)", re.IGNORECASE)


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def without_secrets(url: str) -> str:
    return match[1] + match[2] if (match := _WEB_URL.match(url)) else url


@dataclass(frozen=True, repr=False)
class RemoteModel:
    url: str  # It may hold secrets.
    folder: str  # has all but the weights, and those too once a download has finished
    versions: dict[str, str]  # of the weights that go with the folder's files, by their names

    @classmethod
    def prepare(cls, url: str, options: Mapping[str, Any]) -> "RemoteModel":
        """Fetches the small files, into the download's folder if there is one, and else into a cache."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        key = hashlib.sha256(without_secrets(url).rstrip("/").encode()).hexdigest()[:16]
        folder = os.fspath(options.get("download") or os.path.join(cache, "fst", "models", key))
        checkpoint = Checkpoint(url, **{**options, "download": folder})
        if not is_url(checkpoint.files[0]):  # HF_HUB_OFFLINE has chosen a local copy.
            url = folder = os.path.dirname(checkpoint.files[0])
        if not any(os.path.exists(os.path.join(folder, name)) for name in ("config.json", "params.json")):
            raise UsageError(f"{without_secrets(url)} has no config.json. Give the URL of a model's folder.")
        return cls(url, os.path.abspath(folder), _versions(checkpoint))

    def url_of(self, name: str) -> str:
        if not _WEB_URL.match(self.url):
            return f"{self.url.rstrip('/')}/{name}"
        start, mark, query = self.url.partition("?")
        return f"{start.rstrip('/')}/{quote(name)}{mark}{query}"

    def require_same(self, checkpoint: Checkpoint) -> Checkpoint:
        """Each process opens the URL for itself, and no model may be made of two versions."""
        if not _versions(checkpoint).items() <= self.versions.items():
            raise CheckpointError(
                f"{without_secrets(self.url)} changed on the server after its config was read. Let whatever "
                "writes it finish, then start again."
            )
        return checkpoint

    def __repr__(self) -> str:
        return f"<the model at {without_secrets(self.url)}>"


def _versions(checkpoint: Checkpoint) -> dict[str, str]:
    return {os.path.basename(file): version for file, version in checkpoint.versions.items()}


def finish_download(paths: Paths, options: Mapping[str, Any]) -> None:
    """Copies keep only what they read. A load, be it of no tensor, fetches the rest."""
    if options.get("download"):
        make_plan(paths, {**options, "device": "cpu", "names": []}).load(None)
