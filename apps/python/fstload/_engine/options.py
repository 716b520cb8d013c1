"""What --model-loader-extra-config may hold."""

import os
from collections.abc import Mapping
from typing import Any

from fstload._errors import UsageError
from fstload._options import parse
from fstload._remote import without_secrets

_OF_OPENING = ("allow_trailing_bytes", "timeout")
_OF_READING = ("io", "direct", "share", "threads", "chunk_size", "queue_depth", "verify", "verbose")
_OF_CHECKING = ("check", "sha256", "check_finite")


class Options:
    """The options, sorted by the step that takes them."""

    def __init__(self, config: object, engine: str, of_engine: tuple[str, ...] = ()) -> None:
        """`of_engine` names those that are for the engine's default loader."""
        self.engine = engine
        known = _OF_READING + _OF_CHECKING + _OF_OPENING + ("download",) + of_engine
        if not isinstance(config, Mapping):
            raise UsageError(f"--model-loader-extra-config must be a JSON object, not {config!r}.")
        given = {str(key).replace("-", "_"): value for key, value in config.items() if value is not None}
        if unknown := sorted(given.keys() - known):
            raise UsageError(
                f"--load-format fst has no option {', '.join(unknown)}. {engine} chooses, shards and "
                f"converts the tensors itself, so --model-loader-extra-config takes only {', '.join(known)}."
            )
        self.of_engine, self.opening, self.reading, self._checking = (
            {name: given[name] for name in names if name in given}
            for names in (of_engine, _OF_OPENING, _OF_READING, _OF_CHECKING)
        )
        self._download = {"download": given["download"]} if "download" in given else {}
        parse(self.opening | self.reading | self._download)

    def opening_for(self, remote: object) -> dict[str, Any]:
        """`opening`, with any download if the model is remote."""
        return self.opening | self._download if remote else self.opening

    @property
    def asks_to_verify(self) -> bool:
        return str(self.reading.get("verify", "off")).strip().lower() != "off"

    def shared_reading(self) -> dict[str, Any]:
        """`reading`, for a rank that knows that others will read the same files."""
        asked = {name: str(value).strip().lower() for name, value in self.reading.items()}
        if asked.get("direct") in ("on", "true", "yes", "1") or asked.get("io") == "gds":
            return self.reading
        return {"share": "on"} | self.reading

    def checks_for(self, model: str) -> dict[str, Any]:
        """The checks of whole files that were asked for. A draft model has the same options as its target."""
        checks = dict(self._checking)
        manifests = checks.get("check")
        if isinstance(manifests, Mapping):
            by_model = {os.path.normpath(name): manifest for name, manifest in manifests.items()}
            if os.path.normpath(model) not in by_model:
                named = ", ".join(map(without_secrets, manifests))
                raise UsageError(
                    f"{self.engine} loads {model}, but the option check names only {named}. "
                    "Add its manifest, or null to leave it unchecked."
                )
            checks["check"] = by_model[os.path.normpath(model)]
        return {name: value for name, value in checks.items() if value is not None and value is not False}
