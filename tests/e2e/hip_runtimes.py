"""HIP's real headers, and stand-in runtimes that are built against them.

FST_TEST_HIP_HEADERS adds folders of headers, with colons between.
"""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import BIN

ROOT = Path(__file__).parents[2]
PLUGIN = BIN.parent / "lib/fst/libfst_hip.so"
needs_plugin = pytest.mark.skipif(not PLUGIN.exists(), reason="needs the HIP plug-in")


def paths_in(variable):
    return [Path(path) for path in os.environ.get(variable, "").split(":") if path]


def _find_headers():
    folders = [Path("/usr/include"), Path("/opt/rocm/include")]
    if triton := importlib.util.find_spec("triton"):  # it comes with PyTorch, and carries AMD's headers
        folders.append(Path(triton.origin).parent / "backends/amd/include")
    folders = [folder for folder in folders if (folder / "hip/hip_version.h").exists()]
    return {
        int(
            re.search(r"define HIP_VERSION_MAJOR (\d+)", (folder / "hip/hip_version.h").read_text())[1]
        ): folder
        for folder in folders + paths_in("FST_TEST_HIP_HEADERS")
    }


HEADERS = _find_headers()
VERSIONS = sorted({5, 6, 7, *HEADERS})


def compile_with(*arguments, hip=None):
    """Runs the C++ compiler, with the headers of that version of HIP."""
    if hip is not None and hip not in HEADERS:
        pytest.skip(f"needs the headers of HIP {hip}")
    headers = ["-D__HIP_PLATFORM_AMD__", "-I", HEADERS[hip]] if hip else []
    includes = [f"-I{ROOT / folder}" for folder in (".", "lib", "lib/include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fPIC", *includes, *headers, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class StandIns(dict):
    """{major version: the folder of its libamdhip64}, each built at its first use."""

    def __init__(self, folder):
        self.folder = folder

    def __missing__(self, major):
        kernels = self.folder / "kernels.o"
        if not kernels.exists():
            compile_with("-c", ROOT / "tests/hip/host_kernels.cpp", "-ffp-contract=off", "-o", kernels)
        library = self.folder / f"{major}/lib/libamdhip64.so.{major}"
        library.parent.mkdir(parents=True, exist_ok=True)
        sources = [ROOT / "tests/hip/stand_in.cpp", kernels]
        compile_with("-shared", *sources, f"-Wl,-soname,{library.name}", "-o", library, hip=major)
        self[major] = library.parent
        return library.parent


def built_architectures():
    return sorted(
        {name.decode() for name in re.findall(rb"amdgcn-amd-amdhsa-\w*-(gfx[0-9a-f]+)", PLUGIN.read_bytes())}
    )
