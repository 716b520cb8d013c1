"""The real HIP plug-in, on HIP's real runtimes as far as they go without a GPU, and then on stand-ins.

FST_TEST_HIP_RUNTIMES names folders that hold a real libamdhip64, with colons between.
"""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from benching import Bench
from harness import DEVICE, copy_library, write_safetensors
from hip_runtimes import (
    HEADERS,
    PLUGIN,
    ROOT,
    VERSIONS,
    StandIns,
    built_architectures,
    compile_with,
    needs_plugin,
    paths_in,
)

pytestmark = [needs_plugin, pytest.mark.skipif(DEVICE != "cpu", reason="needs a machine without a GPU")]
NEWEST = max(HEADERS, default=7)
UNBUILT = "gfx803"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return StandIns(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def machine(stand_ins):
    """The environment of a machine with this version of HIP, and two GPUs unless others are given."""

    def environment(major=NEWEST, gpus=None, fault=""):
        built = built_architectures()
        gpus = gpus or [f"{built[0]}:sramecc+:xnack-", built[-1]]
        settings = {"STAND_IN_GPUS": ",".join(gpus), "STAND_IN_FAULT": fault, "CUDA_VISIBLE_DEVICES": ""}
        return {"LD_LIBRARY_PATH": str(stand_ins[major]), **settings}

    return environment


@pytest.fixture
def model(tmp_path):
    values = random.Random(0)
    tensors = {
        f"model.layers.0.mlp.{name}_proj.weight": (
            "F32",
            shape,
            struct.pack("<96f", *(values.gauss(0, 1) for _ in range(96))),
        )
        for name, shape in (("up", [24, 4]), ("down", [4, 24]))
    }
    return write_safetensors(tmp_path / "model.safetensors", tensors, data_start=3)


def rocm_info(fst, environment):
    return json.loads(fst.run("--info", "--json", env=environment).stdout)["backends"][2]


def python(script, *arguments, env):
    pytest.importorskip("fstload")
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("major", VERSIONS)
def test_our_declarations_are_those_of_the_real_headers(major):
    compile_with("-fsyntax-only", ROOT / "tests/hip/check_api.cpp", hip=major)


def test_the_plugin_links_no_runtime():
    needs = subprocess.run(
        ["readelf", "-dW", "--dyn-syms", PLUGIN], capture_output=True, text=True, check=True
    )
    assert "libc.so" in needs.stdout
    assert not any(word in needs.stdout for word in ("amdhip", "UND hip", "UND __hip"))


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
@pytest.mark.parametrize("folder", paths_in("FST_TEST_HIP_RUNTIMES"), ids=str)
def test_a_real_runtime_gives_its_own_no_device(fst, model, folder):
    message = fst.error(5, model, "--device", "rocm:0", env={"LD_LIBRARY_PATH": str(folder)})
    assert "(hipErrorNoDevice)" in message or ": hipErrorNoDevice" in message
    assert f"from {folder}/libamdhip64.so" in message


@pytest.mark.parametrize("major", VERSIONS)
def test_each_version_describes_its_gpus_and_loads(fst, model, machine, major):
    environment = machine(major)
    info = rocm_info(fst, environment)
    assert info["runtime"].startswith(f"HIP {major}.") and environment["LD_LIBRARY_PATH"] in info["runtime"]
    built = built_architectures()
    assert sorted(info["architectures"]) == built
    assert [
        (gpu["name"], gpu["architecture"], gpu["total_bytes"], gpu["available"]) for gpu in info["devices"]
    ] == [("Stand-in", architecture, 192 << 30, True) for architecture in (built[0], built[-1])]
    for more in ([], ["--dtype", "bf16"], ["--quantize", "int8"]):
        options = [model, "--tp", 2, *more, "--device"]
        assert fst.tensors(*options, "rocm:all", env=environment) == fst.tensors(*options, "cpu")


def test_the_unpacking_kernel_passes_its_conformance_checks(machine):
    done = Bench().run("--self-test", "--parts", "unpacking", "--device", "rocm:0", env=machine())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok      a damaged frame is a fault" in done.stdout


def test_each_architecture_gets_its_own_code(fst, model, machine):
    for architecture in built_architectures():
        report = fst.report(model, "--device", "auto", env=machine(gpus=[architecture]))
        assert report["ranks"][0]["device"] == "rocm:0"


def test_rocm_path_names_the_runtime_and_a_broken_one_is_passed_over(fst, machine, stand_ins, tmp_path):
    (tmp_path / "libamdhip64.so.9").write_text("no library")
    environment = machine() | {"LD_LIBRARY_PATH": str(tmp_path), "ROCM_PATH": str(stand_ins[NEWEST].parent)}
    assert str(stand_ins[NEWEST]) in rocm_info(fst, environment)["runtime"]


def test_therocks_wheels_serve_where_their_command_is_on_the_path(fst, machine, stand_ins, tmp_path):
    """The build takes their compiler then, and such a machine may have no other ROCm."""
    wheel = shutil.copytree(stand_ins[NEWEST], tmp_path / "lib/python3.12/site-packages/_rocm_sdk_core/lib")
    (tmp_path / "bin").mkdir()
    search = {"LD_LIBRARY_PATH": "", "ROCM_PATH": "", "PATH": f"{tmp_path}/bin/:{os.environ['PATH']}"}
    assert str(tmp_path) not in str(rocm_info(fst, machine() | search)["runtime"])
    (tmp_path / "bin/rocm-sdk").touch()
    found = rocm_info(fst, machine() | search)["runtime"].partition(" from ")[2]
    assert wheel.samefile(Path(found).parent)


def test_the_plugin_may_lie_in_a_folder_with_a_space_in_its_name(fst, model, machine, tmp_path):
    (plugins := tmp_path / "my tools/fst").mkdir(parents=True)
    shutil.copy(PLUGIN, plugins)
    environment = machine(min(HEADERS, default=5))
    environment["LD_LIBRARY_PATH"] += ":" + copy_library(plugins.parent)["LD_LIBRARY_PATH"]
    assert fst.report(model, "--device", "rocm:0", env=environment)["proof"] == "verified"


def test_an_unbuilt_architecture_is_named_before_any_launch(fst, model, machine):
    environment = machine(gpus=[f"{UNBUILT}:xnack-", built_architectures()[0]])
    wanted = f"no kernels for {UNBUILT}, only for "
    remedy = f"-DFST_HIP_ARCHS={UNBUILT}"
    unbuilt, built = rocm_info(fst, environment)["devices"]
    assert (unbuilt["available"], built["available"], built["reason"]) == (False, True, None)
    text = fst.run("--info", env=environment).stdout
    error = fst.error(5, model, "--device", "rocm:0", env=environment)
    for message in (unbuilt["reason"], " ".join(text.split()), error):
        assert wanted in message and remedy in message
    assert fst.report(model, "--device", "rocm:1", env=environment)["warnings"] == []

    for gpus, device in ((environment, "rocm:1"), (machine(gpus=[UNBUILT]), "cpu")):
        report = fst.report(model, "--device", "auto", env=gpus)
        (warning,) = (each for each in report["diagnostics"] if each["severity"] == "warning")
        assert report["ranks"][0]["device"] == device
        assert warning["code"] == "gpu-unusable" and remedy in warning["text"]


@pytest.mark.parametrize(
    "function",
    [
        "ModuleLoadData",
        "ModuleGetFunction",
        "ModuleLaunchKernel",
        "Malloc",
        "MemcpyAsync",
        "HostRegister",
        "EventRecord",
        "StreamWaitEvent",
        "StreamQuery",
    ],
)
def test_a_call_that_fails_once_is_never_missed(fst, model, machine, function):
    fault = machine(fault=f"hip{function} {1 if function in ('ModuleLoadData', 'HostRegister') else 2}")
    done = fst.run(model, "--device", "rocm:0", "--dtype", "bf16", env=fault)
    assert done.returncode in (1, 5) and "hipErrorLaunchFailure" in done.stderr


def test_a_failed_launch_is_not_hidden_by_the_next(fst, tmp_path, machine):
    """Forty ops take two launches. Without checksums, nothing but the first one's status tells."""
    path = write_safetensors(tmp_path / "m.safetensors", {f"w{i}": ("F32", [1], bytes(4)) for i in range(40)})
    options = [path, "--device", "rocm:0", "--dtype", "bf16", "--verify", "off"]
    after_the_trial_launches = machine(min(HEADERS, default=5), fault="hipModuleLaunchKernel 3")
    assert "launch the copy kernel" in fst.error(1, *options, env=after_the_trial_launches)


HOST_PROGRAM = """
import ctypes, sys, fstload
hip = ctypes.CDLL(f"libamdhip64.so.{sys.argv[2]}")
assert hip.hipSetDevice(1) == 0 and hip.hipSetDevice(99) != 0
try:
    fstload.load(sys.argv[1], device="rocm:0", dtype="bf16")
    outcome = "loaded"
except fstload.Error:
    outcome = "failed"
error, device = hip.hipGetLastError(), ctypes.c_int()
hip.hipGetDevice(ctypes.byref(device))
print(outcome, error, device.value)
"""


@pytest.mark.parametrize("major", VERSIONS)
def test_the_host_programs_error_stays_its_own(model, machine, major):
    invalid_device = 101 if major >= 7 else 0  # before HIP 7, any later call wipes an error
    assert python(HOST_PROGRAM, model, str(major), env=machine(major)) == f"loaded {invalid_device} 1\n"
    assert (
        python(HOST_PROGRAM, model, str(major), env=machine(major, fault="hipMemGetInfo 1")) == "failed 0 1\n"
    )


CALLERS_MEMORY = """
import sys, fstload
name = "model.layers.0.mlp.up_proj.weight"
destination = fstload.load(sys.argv[1], device="rocm:1")[name]
print(fstload.open(sys.argv[1]).read_into([(name, destination)])["proof"])
"""


@pytest.mark.parametrize("major", VERSIONS)
def test_each_version_knows_the_callers_memory(model, machine, major):
    """HIP 6 renumbered the kinds of memory."""
    assert python(CALLERS_MEMORY, model, env=machine(major)) == "verified\n"


IMPORT_ORDER = """
import sys
if sys.argv[2] == "torch first":
    import torch
import fstload
device = fstload.load(sys.argv[1])["model.layers.0.mlp.up_proj.weight"].device
assert ("torch" in sys.modules) == (sys.argv[2] == "torch first")
import torch
print(device, *{line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line})
"""


def install_torch(site, layout, runtime):
    """A package that loads HIP as a ROCm build of PyTorch does. Gives the runtime's file."""
    (site / "torch/lib").mkdir(parents=True)
    places = {"bundled": "torch/lib/libamdhip64.so", "therock": f"_rocm_sdk_core/lib/{runtime.name}"}
    library = site / places.get(layout, f"rocm/lib/{runtime.name}")
    library.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(runtime, library)
    linker = site / "torch/lib/libc10_hip.so"
    search = [f"-Wl,-rpath,{library.parent}"] if layout == "system" else []
    compile_with("-shared", "-Wl,--no-as-needed", library, *search, "-o", linker)
    if layout == "therock":
        (site / "torch/_rocm_init.py").touch()
        (site / "rocm_sdk.py").write_text(f"def find_libraries(name): return [{str(library)!r}]")
    loaded = linker if layout == "system" else library
    (site / "torch/__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(loaded)!r})")
    return library


@pytest.mark.parametrize("layout", ["bundled", "therock", "system"])
def test_one_runtime_in_either_order_of_imports(model, machine, stand_ins, tmp_path, layout):
    library = install_torch(tmp_path / "site", layout, stand_ins[NEWEST] / f"libamdhip64.so.{NEWEST}")
    environment = machine() | {
        "LD_LIBRARY_PATH": "",
        "ROCM_PATH": str(stand_ins[min(HEADERS)].parent),  # another one, which would otherwise be taken
        "PYTHONPATH": f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}",
    }
    for order in ("torch first", "torch last"):
        assert python(IMPORT_ORDER, model, order, env=environment) == f"rocm:0 {library}\n"


def test_no_runtime_is_loaded_beside_the_programs_own_nor_for_the_cpu(model, machine, stand_ins, tmp_path):
    name = f"libamdhip64.so.{NEWEST}"
    install_torch(tmp_path / "site", "bundled", stand_ins[NEWEST] / name)
    script = """
import ctypes, sys, fstload
runtimes = lambda: {line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line}
fstload.load(sys.argv[1], device="cpu")
assert not runtimes()
ctypes.CDLL(sys.argv[2])
fstload.load(sys.argv[1], device="rocm:1")
print(*runtimes())
"""
    own = shutil.copy(stand_ins[NEWEST] / name, tmp_path / "libamdhip64-1a2b3c.so")
    environment = machine() | {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}"}
    assert python(script, model, own, env=environment) == f"{own}\n"
