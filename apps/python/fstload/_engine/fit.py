"""Whether an engine has what its plug-in uses. Its number is not asked, so a newer one may run."""

import inspect
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name

from fstload._errors import UnavailableError


def require_functions(
    engine: str, version: str, tested: Sequence[str], functions: Mapping[str, tuple[str, ...]]
) -> None:
    """`functions` has the parameters that each `module:name` must begin with. Further ones need defaults."""
    for name, expected in functions.items():
        try:
            parameters = list(inspect.signature(resolve_name(name)).parameters.values())
        except (AttributeError, ModuleNotFoundError):
            parameters = []
        known, added = parameters[: len(expected)], parameters[len(expected) :]
        if tuple(each.name for each in known) != expected or any(
            each.default is each.empty for each in added
        ):
            raise UnavailableError(
                f"--load-format fst does not fit {engine} {version}, which has no "
                f"{name.partition(':')[2]}({', '.join(expected)}). It was tested with {engine} "
                f"{', '.join(tested)}. Install one of those or a newer fst-load, or choose another "
                "load format."
            )
