"""Runs the built commands as a user would, and writes checkpoints byte by byte.

FST_BIN is the folder of the commands, and FST_TEST_DEVICE the device that loads go to.
"""

import ctypes
import json
import math
import mmap
import os
import shutil
import signal
import struct
import subprocess
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors import deserialize

BIN = Path(os.environ.get("FST_BIN", Path(__file__).parents[2] / "build" / "bin")).absolute()
DEVICE = os.environ.get("FST_TEST_DEVICE", "cpu")
NOBODY = 65534
BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "C64 F64 I64 U64",
    }.items()
    for name in names.split()
}

SIMULATION = BIN.parent / "simulation"
needs_simulation = pytest.mark.skipif(
    not SIMULATION.exists(), reason="needs the build tree's simulated GPUs and faults"
)


def simulated(**settings):
    """The environment in which a command sees simulated GPUs, with these FST_SIMULATED_ settings."""
    environment = {f"FST_SIMULATED_{name.upper()}": str(value) for name, value in settings.items()}
    return {"LD_LIBRARY_PATH": str(SIMULATION), **environment}


def crc(data):
    return f"{zlib.crc32(data):08x}"


def file_bytes(header, data=b""):
    header = header.encode() if isinstance(header, str) else header
    return struct.pack("<Q", len(header)) + header + data


def write_safetensors(path, tensors, metadata=None, data_start=None):
    """Writes {name: (dtype, shape, bytes)} in that order; `data_start` is the data offset modulo 8."""
    header, offset = ({"__metadata__": metadata} if metadata else {}), 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    text = json.dumps(header).encode()
    text += b" " * (((data_start or 0) - len(text)) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file_bytes(text, b"".join(t[2] for t in tensors.values())))
    return path


def write_sparse(path, tensors):
    """Writes {name: (dtype, shape)} with a hole for the data, which reads as zeros and takes no space."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    os.truncate(path, path.write_bytes(file_bytes(json.dumps(header))) + end)
    return path


def evict(path, offset=0):
    """Drops the file from the page cache, from `offset` on."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)


def is_cached(path, offset):
    """Whether the page cache has any of the file from `offset` on, which is the start of a page."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY, offset=offset) as view:
        pages = ctypes.create_string_buffer(math.ceil(len(view) / mmap.PAGESIZE))
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), pages) == 0
    return any(page & 1 for page in pages.raw)


def make_cold(path, offset=0):
    """Evicts the file from `offset` on. Skips the test unless a load would then have to read it directly."""
    if not has_direct_reads(path):
        pytest.skip("needs a file system with direct reads")
    evict(path, offset)
    if is_cached(path, offset):
        pytest.skip("needs a file system whose pages can be evicted")


def has_direct_reads(path):
    """Asks the file system itself, so that no fault of the code under test can pass for a no."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file, mmap.mmap(-1, 4096) as page:
            return file.readinto(page) > 0
    except OSError:
        return False


def read_safetensors(*paths):
    """{name: (dtype, shape, bytes)}, as the reference reads the files."""
    return {
        name: (t["dtype"], t["shape"], bytes(t["data"]))
        for path in paths
        for name, t in deserialize(path.read_bytes())
    }


def summary(tensors):
    """What Fst.tensors gives for a rank that holds exactly {name: (dtype, shape, bytes)}."""
    return {name: (dtype, list(shape), crc(data)) for name, (dtype, shape, data) in tensors.items()}


def listed(rank):
    """{name: (dtype, shape, crc32)} of one rank of a report."""
    return {t["name"]: (t["dtype"], t["shape"], t["crc32"]) for t in rank["tensors"]}


def copy_library(folder):
    """Copies libfst without its plug-ins, and gives the environment in which a command takes that copy."""
    bundled = (BIN.parent / "lib/fst").glob("lib*.so.*")  # a tarball's; plug-ins have no version
    for library in [*(BIN.parent / "lib").glob("libfst.so.*"), *bundled]:
        shutil.copy(library, folder)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}


class Fst:
    program = BIN / "fst-load"

    def __init__(self, *launcher):
        self.launcher, self.device, self.env, self.user = launcher, DEVICE, {}, {}

    @classmethod
    def as_nobody(cls, folder):
        """Runs as another user on the CPU, from a copy in `folder`: others may not reach the build."""
        folder.chmod(0o755)
        runner = cls()
        runner.program, runner.env = shutil.copy(cls.program, folder), copy_library(folder)
        runner.device, runner.user = "cpu", {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        return runner

    def command(self, *args):
        device = [] if "--device" in args else ["--device", self.device]
        return [str(word) for word in (*self.launcher, self.program, *device, *args)]

    def run(self, *args, env=None, **kwargs):
        kwargs |= self.user | {"env": os.environ | self.env | (env or {})}
        return subprocess.run(self.command(*args), capture_output=True, text=True, timeout=300, **kwargs)

    @contextmanager
    def started(self, *args):
        """A running command, which is killed if the test ends before it does."""

        def heed_interrupts():  # a shell's background job ignores SIGINT, and so would its children
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(self.command(*args), preexec_fn=heed_interrupts, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def report(self, *args, **kwargs):
        """The JSON of a run that must succeed."""
        done = self.run("--json", "--list", *args, **kwargs)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def tensors(self, *args, **kwargs):
        """{rank: {name: (dtype, shape, crc32)}} of a run that must succeed."""
        return {rank["rank"]: listed(rank) for rank in self.report(*args, **kwargs)["ranks"]}

    def error(self, exit_code, *args, **kwargs):
        """The message of a run that must fail with this code."""
        done = self.run("--json", *args, **kwargs)
        assert done.returncode == exit_code, done.stderr
        report = json.loads(done.stdout)
        assert (report["status"], report["exit_code"]) == ("error", exit_code)
        assert report["error"] in done.stderr
        return report["error"]
