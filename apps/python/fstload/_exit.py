"""Stops all reading when the program ends, before Python and the GPU runtime shut down."""

import atexit
import weakref

from fstload import _core

_running: "set[weakref.ref[_core.Stream | _core.Transfer]]" = set()


def close_at_exit(work: "_core.Stream | _core.Transfer") -> None:
    _running.add(weakref.ref(work, _running.discard))


@atexit.register
def _stop() -> None:
    _core.begin_exit()
    for reference in _running.copy():
        if (work := reference()) is not None:
            work.close()
