"""Starts fresh processes, each with a time limit, and watches the GPU's memory meanwhile."""

import importlib
import multiprocessing
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from . import RaceError

# Children are forked from a server that has imported PyTorch and has never touched a GPU.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["numpy", "torch"])


class TimedOut(RaceError):
    pass


def _answer(pipe: Connection, module: str, function: str, arguments: tuple[Any, ...]) -> None:
    os.dup2(2, 1)  # stdout is for the table
    try:
        pipe.send((getattr(importlib.import_module(f"racing.{module}"), function)(*arguments), None))
    except Exception as error:
        pipe.send((None, f"{type(error).__name__}: {error}"))
    os._exit(0)


def call_forked(timeout: float, module: str, function: str, *arguments: Any) -> Any:
    """Calls a function of this package in a new process, which is gone by the time this returns."""
    ours, theirs = FORK_SERVER.Pipe(duplex=False)
    process = FORK_SERVER.Process(target=_answer, args=(theirs, module, function, arguments))
    process.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            raise TimedOut(f"no result after {timeout:g} s")
        result, error = ours.recv()
    except EOFError:
        process.join(timeout)
        raise RaceError(f"the process died with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    if error:
        raise RaceError(error)
    return result


@dataclass(frozen=True)
class Finished:
    output: bytes
    seconds: float
    peak_resident_bytes: int
    cpu_seconds: float


def execute(timeout: float, command: list[str], cpus: list[int], cwd: str | None = None) -> Finished:
    if set(cpus) != os.sched_getaffinity(0):
        command = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *command]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=errors, cwd=cwd)
        timer = threading.Timer(timeout, process.kill)
        timer.daemon = True
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        timer.cancel()
        output.seek(0)
        errors.seek(0)
        if seconds >= timeout:
            raise TimedOut(f"no result after {timeout:g} s")
        if process.returncode != 0:
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RaceError(f"exit status {process.returncode}: {last_line}")
        return Finished(output.read(), seconds, usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)


class GpuMonitor:
    """Reads the memory in use from NVIDIA's driver, which sees every allocator. Without it, no readings."""

    def __init__(self) -> None:
        self.gpus: list[Any] = []
        self.driver: str | None = None
        try:
            pynvml = importlib.import_module("pynvml")
            pynvml.nvmlInit()
        except Exception:
            return
        self.nvml = pynvml
        self.driver = pynvml.nvmlSystemGetDriverVersion()
        self.gpus = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]

    def _used(self) -> int:
        return sum(self.nvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in self.gpus)

    @contextmanager
    def watch(self, device: str) -> Iterator[list[tuple[float, int]]]:
        """Fills the list with (time, bytes above the level at the start), a hundred times a second."""
        readings: list[tuple[float, int]] = []
        if device == "cpu" or not self.gpus:
            yield readings
            return
        done, idle = threading.Event(), self._used()

        def poll() -> None:
            while not done.wait(0.01):
                used = self._used()
                readings.append((time.monotonic(), used - idle))

        thread = threading.Thread(target=poll)
        thread.start()
        try:
            yield readings
        finally:
            done.set()
            thread.join()
