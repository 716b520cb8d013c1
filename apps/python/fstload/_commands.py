"""The entry points that pip installs. Each replaces Python with the real command."""

import os
import signal
import sys
from typing import NoReturn

from fstload._rocm import pythons_runtime


def _become(command: str) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if (runtime := pythons_runtime()) and runtime.name.startswith("libamdhip64"):
        os.environ.setdefault("ROCM_PATH", str(runtime.parents[1]))  # the machine may have no other
    path = os.path.join(os.path.dirname(__file__), "bin", command)
    os.execv(path, [path, *sys.argv[1:]])


def fst_load() -> NoReturn:
    _become("fst-load")


def fst_bench() -> NoReturn:
    _become("fst-bench")
