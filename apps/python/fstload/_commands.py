"""The entry points that pip installs. Each replaces Python with the real command."""

import os
import signal
import sys
from typing import NoReturn


def _become(command: str) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    path = os.path.join(os.path.dirname(__file__), "bin", command)
    os.execv(path, [path, *sys.argv[1:]])


def fst_load() -> NoReturn:
    _become("fst-load")


def fst_bench() -> NoReturn:
    _become("fst-bench")
