"""What `auto` says on a machine that has a GPU which it can't use.

The commands run in a mount namespace of their own, where plain files stand for /dev and the PCI bus.
"""

import os
import shutil
import subprocess
import sys

import pytest
from harness import BIN, DEVICE, Fst, copy_library, write_safetensors
from hip_runtimes import ROOT, needs_plugin

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="needs a machine without a GPU")

MI300X, RADEON, H100 = ("0x1002", "0x120000"), ("0x1002", "0x030000"), ("0x10de", "0x030200")
NOT_GPUS = [("0x1002", "0x040300"), ("0x10de", "0x068000"), ("0x1a03", "0x030000")]


@pytest.fixture
def model(tmp_path):
    return write_safetensors(tmp_path / "model.safetensors", {"w": ("U8", [4], b"abcd")})


@pytest.fixture
def machine(tmp_path):
    def launcher(cards=(), nodes=None):
        for folder in ("pci", "dev"):
            (tmp_path / folder).mkdir()
        for slot, (vendor, kind) in enumerate(cards):
            (card := tmp_path / f"pci/0000:{slot:02x}:00.0").mkdir()
            (card / "vendor").write_text(f"{vendor}\n")
            (card / "class").write_text(f"{kind}\n")
        for name, mode in (nodes or {}).items():
            (tmp_path / "dev" / name).touch(mode)
        script = (
            'mount --bind "$0/pci" /sys/bus/pci/devices && touch "$0/dev/null" "$0/dev/urandom" && '
            'mount --bind /dev/null "$0/dev/null" && mount --bind /dev/urandom "$0/dev/urandom" && '
            'mount --rbind "$0/dev" /dev && exec setpriv --bounding-set=-all "$@"'
        )
        words = ["unshare", "-rm", "sh", "-c", script, tmp_path]
        if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True).returncode:
            pytest.skip("needs a mount namespace")
        return words

    return launcher


def warning_of(launcher, model, **environment):
    report = Fst(*launcher).report(model, "--device", "auto", env=environment)
    assert report["ranks"][0]["device"] == "cpu"
    assert [each["code"] for each in report["diagnostics"]] == ["gpu-unusable"]
    (warning,) = report["warnings"]
    return warning


def test_other_cards_of_the_same_vendors_are_no_gpus(machine, model):
    report = Fst(*machine(NOT_GPUS)).report(model, "--device", "auto")
    assert [(each["code"], each["severity"]) for each in report["diagnostics"]] == [("no-gpu", "note")]


def test_a_build_without_the_plugins(machine, model, tmp_path):
    launcher = machine([H100, MI300X])
    warning = warning_of(launcher, model, **copy_library(tmp_path))
    assert all(word in warning for word in ("NVIDIA GPU", "libfst_cuda.so", "AMD GPU", "libfst_hip.so"))
    assert Fst(*launcher).report(model, "--device", "cpu")["warnings"] == []


@needs_plugin
@pytest.mark.parametrize(
    ("cards", "nodes", "environment", "remedy"),
    [
        ([MI300X], {}, {}, "--device /dev/kfd"),
        ([RADEON], {"kfd": 0}, {}, "render and video"),
        ([], {"kfd": 0o666}, {"ROCR_VISIBLE_DEVICES": ""}, "ROCR_VISIBLE_DEVICES is ''"),
        ([], {"kfd": 0o666}, {}, "rocminfo"),
    ],
)
def test_an_amd_gpu_that_the_runtime_does_not_find(machine, model, cards, nodes, environment, remedy):
    warning = warning_of(machine(cards, nodes), model, **environment)
    if "no HIP runtime" in warning:
        pytest.skip("needs a HIP runtime")
    assert "AMD GPU" in warning and "hipError" in warning and remedy in warning


@pytest.mark.skipif(not (BIN.parent / "lib/fst/libfst_cuda.so").exists(), reason="needs the CUDA plug-in")
def test_an_nvidia_gpu_without_its_driver(machine, model):
    warning = warning_of(machine([H100]), model)
    assert "NVIDIA GPU" in warning and "cudaError" in warning and "--gpus all" in warning


def test_a_pytorch_that_does_not_see_the_gpu(machine, tmp_path):
    pytest.importorskip("fstload")
    (tmp_path / "torch.py").write_text("__version__ = '2.9+cpu'\nclass cuda: is_available = lambda: False")
    script = "from fstload._options import device_in_torch; print(device_in_torch('auto'))"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    command = [*machine(nodes={"kfd": 0o666}), sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout == "cpu\n" and "LoadWarning" in done.stderr and "ROCm build of PyTorch" in done.stderr


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs CUDA's headers")
def test_which_nvidia_gpus_a_build_can_serve(tmp_path):
    program = tmp_path / "verdict"
    includes = [f"-I{ROOT / folder}" for folder in (".", "lib", "lib/include")]
    without_the_rest = ["-cudart", "none", "-Xcompiler", "-ffunction-sections", "-Xlinker", "--gc-sections"]
    source = ROOT / "tests/cuda/verdict.cpp"
    subprocess.run(["nvcc", "-std=c++20", *includes, *without_the_rest, source, "-o", program], check=True)

    def verdict(option, gpu):
        return subprocess.check_output([program, option, gpu[:-1], gpu[-1]], text=True)

    gpus = ["75", "80", "89", "90", "120"]
    assert [gpu for gpu in gpus if verdict("all-major", gpu)] == ["75"]  # PTX serves the later ones
    assert [gpu for gpu in gpus if verdict("native", gpu)] == ["75", "120"]
    message = verdict("native", "120")
    assert "no kernels for sm_120, only for sm_80, sm_90" in message and "-DFST_CUDA_ARCH=sm_120" in message
