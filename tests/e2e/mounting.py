"""A folder as `rclone mount` shows it. It reads ahead in a local file just as in a bucket."""

import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


class Mount:
    def __init__(self, path, process):
        self.path, self.process = path, process

    def bytes_fetched(self):
        """All that the mount's process has read so far, as the kernel counts it."""
        return int(re.search(r"rchar: (\d+)", Path(f"/proc/{self.process.pid}/io").read_text())[1])

    @contextmanager
    def fetching_at_most(self, limit):
        before = self.bytes_fetched()
        yield
        assert self.bytes_fetched() - before <= limit


@contextmanager
def mounted(folder, point, *more_options):
    """Skips the test where that can't be done."""
    if not shutil.which("rclone") or not shutil.which("fusermount3"):
        pytest.skip("needs rclone and fuse3")
    point.mkdir()
    # It reads a quarter as far ahead as by default, to suit small files. Its hashes would read them again.
    options = ["--buffer-size", "4M", "--no-checksum", "--config", os.devnull]
    command = ["rclone", "mount", *options, *more_options, folder, point]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not point.is_mount():
                if process.poll() is not None:
                    pytest.skip(f"can't mount with FUSE: {process.stderr.read().strip()}")
                time.sleep(0.01)
            yield Mount(point, process)
        finally:
            # Lazily, in case a failed test still has a file open.
            subprocess.run(["fusermount3", "-uzq", point], check=False)
            process.kill()
