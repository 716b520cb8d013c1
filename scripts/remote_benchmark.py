#!/usr/bin/env python3
"""Measures loads from a real S3 server on loopback, beside s5cmd and the Run:ai streamer.

It needs minio and s5cmd on PATH. The contenders take turns, and each figure is the median of the rounds.
Every load by fst must give the checksums that zlib takes of the files. Exits 1 if a target is missed.
"""

import argparse
import fcntl
import json
import math
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from racing.checkpoint import Checkpoint, open_checkpoint

URL = "s3://models/model"
MIB = 1 << 20
RANKS = 4

# Its time leaves out Python's start and the imports. It keeps the tensors, as fst does, and verifies nothing.
RUNAI = """
import sys, time
from runai_model_streamer import SafetensorsStreamer
start = time.perf_counter()
with SafetensorsStreamer() as streamer:
    streamer.stream_files(sys.argv[1:], device="cpu", owned=True)
    tensors = dict(streamer.get_tensors())
    print(time.perf_counter() - start, sum(tensor.nbytes for tensor in tensors.values()))
"""


def write_llama(folder: Path, gigabytes: float) -> None:
    """Random BF16 weights in files of 490 MB. More than a quarter of them are split by columns."""
    hidden, inner, layers_a_file = 2048, 8192, 4
    shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"}
    shapes |= {f"self_attn.{name}_proj": (hidden // 4, hidden) for name in "kv"}
    shapes |= {
        "mlp.down_proj": (hidden, inner),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
    }
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    count = math.ceil(gigabytes * 1e9 / (layers_a_file * sum(sizes.values())))
    source, weight_map = random.Random(0), {}
    for number in range(count):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors"
        header, end = {}, 0
        for layer in range(number * layers_a_file, (number + 1) * layers_a_file):
            for name, shape in sorted(shapes.items()):
                begin, end = end, end + sizes[name]
                full_name = f"model.layers.{layer}.{name}.weight"
                header[full_name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
                weight_map[full_name] = file
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            out.writelines(source.randbytes(MIB) for _ in range(end // MIB))
    config = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": inner, "vocab_size": 32000}
    config |= {
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": count * layers_a_file,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def checksums_of(checkpoint: Checkpoint) -> dict[str, str]:
    sums = {}
    for name, tensor in checkpoint.tensors.items():
        with (checkpoint.folder / tensor.file).open("rb") as file:
            file.seek(tensor.start)
            crc = 0
            for done in range(0, tensor.size, MIB):
                crc = zlib.crc32(file.read(min(MIB, tensor.size - done)), crc)
        sums[name] = f"{crc:08x}"
    return sums


@contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Gives its port, and points this process's children at it and at nothing else."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        HOME=str(folder),
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        S3_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )
    settings = {"ROOT_USER": "benchmark", "ROOT_PASSWORD": "benchmark", "UPDATE": "off", "BROWSER": "off"}
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    with subprocess.Popen(command, env=environment) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


class Relay:
    """Passes requests on to the server, late or not at all, and counts the bytes of the replies."""

    def __init__(self, port: int, delay: float = 0, failing: float = 0) -> None:
        self._port, self._delay, self._failing = port, delay, failing
        self._dice, self._lock = random.Random(0), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes = self.requests = self.failures = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self._port)) as server, suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while request := client.recv(1 << 16):  # a GET is one small write
                with self._lock:
                    fails = self._dice.random() < self._failing
                    fault = self._dice.choice(("503", "hang-up", "short")) if fails else None
                    self.requests += 1
                    self.failures += fails
                time.sleep(self._delay)
                if fault == "503":
                    client.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n")
                    continue
                if fault != "hang-up":
                    server.sendall(request)
                    self._pass_reply(server, client, share=0.5 if fault else 1)
                if fault:
                    return

    def _pass_reply(self, server: socket.socket, client: socket.socket, share: float) -> None:
        """The body is spliced, so that the relay takes little of the cores that it shares."""
        while (end := (start := server.recv(4096, socket.MSG_PEEK)).find(b"\r\n\r\n")) < 0:
            if not start:
                raise ConnectionError
        head = server.recv(end + 4)
        client.sendall(head)
        left = size = int(share * int(head.lower().partition(b"content-length:")[2].split()[0]))
        out_of_pipe, into_pipe = os.pipe()
        try:
            fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, MIB)
            while left and (waiting := os.splice(server.fileno(), into_pipe, left)):
                left -= waiting
                while waiting:
                    waiting -= os.splice(out_of_pipe, client.fileno(), waiting)
        finally:
            os.close(out_of_pipe)
            os.close(into_pipe)
            with self._lock:
                self.bytes += size - left


def listed(report: dict[str, Any]) -> dict[str, str]:
    return {tensor["name"]: tensor["crc32"] for tensor in report["ranks"][0]["tensors"]}


class Contenders:
    """Each method gives the seconds that it took."""

    def __init__(self, program: list[str], checkpoint: Checkpoint, memory: Path) -> None:
        self._program, self._checkpoint, self._memory = program, checkpoint, memory
        self._whole = checksums_of(checkpoint)
        self._ranks = [self._local_rank(rank) for rank in range(RANKS)]
        self.peak_beyond_tensors = 0

    def _local_rank(self, rank: int) -> dict[str, str]:
        words = [str(self._checkpoint.folder), "--tp", str(RANKS), "--rank", str(rank), "--stream"]
        return listed(json.loads(subprocess.check_output([*self._program, *words])))

    def fst(self, relay: Relay | None = None, ranks: bool = False) -> float:
        """From the start of the processes to their end."""
        environment = os.environ | ({"AWS_ENDPOINT_URL": relay.url} if relay else {})
        words = [["--tp", str(RANKS), "--rank", str(rank)] for rank in range(RANKS)] if ranks else [[]]
        start = time.perf_counter()
        processes = [
            subprocess.Popen([*self._program, URL, *own], env=environment, stdout=subprocess.PIPE)
            for own in words
        ]
        for process, expected in zip(processes, self._ranks if ranks else [self._whole], strict=True):
            assert process.stdout is not None
            report = json.load(process.stdout)
            _, status, usage = os.wait4(process.pid, 0)
            if status != 0 or listed(report) != expected:
                sys.exit("fst-load failed, or gave wrong checksums")
            if not ranks:
                on_host = report["bytes_loaded"] if report["ranks"][0]["device"] == "cpu" else 0
                self.peak_beyond_tensors = max(self.peak_beyond_tensors, usage.ru_maxrss * 1024 - on_host)
        return time.perf_counter() - start

    def s5cmd_to_memory(self) -> float:
        with tempfile.TemporaryDirectory(dir=self._memory) as folder:
            return self._s5cmd("cp", f"{URL}/*", f"{folder}/")

    def s5cmd_to_nowhere(self) -> float:
        return self._s5cmd("cat", f"{URL}/*")

    def _s5cmd(self, *words: str) -> float:
        start = time.perf_counter()
        subprocess.run(["s5cmd", *words], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    def runai(self) -> float:
        files = [f"{URL}/{file.name}" for file in self._checkpoint.files]
        seconds, size = subprocess.check_output([sys.executable, "-c", RUNAI, *files]).split()[-2:]
        assert int(size) == self._checkpoint.size
        return float(seconds)


def measure(contenders: Contenders, size: int, port: int, rounds: int) -> bool:
    late, failing, counting = Relay(port, delay=0.05), Relay(port, failing=0.1), Relay(port)
    fetched = []

    def ranks() -> float:
        counting.bytes = 0
        seconds = contenders.fst(counting, ranks=True)
        fetched.append(counting.bytes / size)
        return seconds

    ways: dict[str, Callable[[], float]] = {
        "fst-load, verified": contenders.fst,
        "s5cmd cp, into memory": contenders.s5cmd_to_memory,
        "s5cmd cat, keeping nothing": contenders.s5cmd_to_nowhere,
        "Run:ai streamer": contenders.runai,
        "fst-load, through the relay": lambda: contenders.fst(counting),
        "fst-load, relay adds 50 ms": lambda: contenders.fst(late),
        "fst-load, relay fails 1 in 10": lambda: contenders.fst(failing),
        "fst-load, 4 ranks, through the relay": ranks,
    }
    if not find_spec("runai_model_streamer_s3"):
        print("Skipping the Run:ai streamer: pip install runai-model-streamer runai-model-streamer-s3 torch")
        del ways["Run:ai streamer"]
    rates: dict[str, list[float]] = {label: [] for label in ways}
    contenders.fst()  # which warms the server
    for number in range(rounds):
        # In a virtual machine, memory that was just freed is faster to get, so the order matters.
        for label in random.Random(number).sample(list(ways), len(ways)):
            rates[label].append(size / ways[label]() / 1e9)
    median = {label: statistics.median(each) for label, each in rates.items()}
    machine = f"{os.cpu_count()} CPUs, load average {os.getloadavg()[0]:.1f}"
    print(f"\n{size / 1e9:.2f} GB, {rounds} rounds, {machine}\n")
    for label, each in rates.items():
        print(f"{label:38}{median[label]:6.2f} GB/s  ({min(each):.2f} to {max(each):.2f})")

    own = median["fst-load, verified"]
    targets = [
        ("rate over s5cmd's, into memory", own / median["s5cmd cp, into memory"], 0.9, math.inf),
        ("MiB beyond the tensors", contenders.peak_beyond_tensors / MIB, 0, 256),
        ("rate kept with 50 ms added", median["fst-load, relay adds 50 ms"] / own, 0.8, math.inf),
        ("fetched by 4 ranks, at worst", max(fetched), 0, 1.05),
    ]
    if "Run:ai streamer" in median:
        targets.append(("rate over the Run:ai streamer's", own / median["Run:ai streamer"], 1, math.inf))
    print(f"\n{failing.failures} of {failing.requests} requests were made to fail, and all checksums held.\n")
    for label, value, least, most in targets:
        bound = f"at least {least}" if least else f"at most {most}"
        print(f"{label:36}{value:8.3f}  {bound:14}{'met' if least <= value <= most else 'MISSED'}")
    return all(least <= value <= most for _, value, least, most in targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a folder (default: a made-up Llama of 2.4 GB)")
    parser.add_argument("--bin", type=Path, default=Path(__file__).parents[1] / "build" / "bin")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", type=Path, default=Path("/dev/shm"), help="a tmpfs for s5cmd's copies")
    options = parser.parse_args()
    if not (shutil.which("minio") and shutil.which("s5cmd")):
        parser.error("minio and s5cmd are needed: conda-forge has minio-server and s5cmd")
    with tempfile.TemporaryDirectory(prefix="fst-remote-") as work, minio(Path(work)) as port:
        if options.model is None:
            (folder := Path(work) / "model").mkdir()
            write_llama(folder, gigabytes=2)
        checkpoint = open_checkpoint(options.model or folder)
        subprocess.run(["s5cmd", "mb", "s3://models"], check=True, stdout=subprocess.DEVNULL)
        for file in [*checkpoint.files, *checkpoint.folder.glob("*.json")]:
            subprocess.run(["s5cmd", "cp", file, f"{URL}/{file.name}"], check=True, stdout=subprocess.DEVNULL)
        os.sync()
        program = [str(options.bin / "fst-load"), "--device", options.device, "--json", "--list"]
        met = measure(Contenders(program, checkpoint, options.memory), checkpoint.size, port, options.rounds)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
