"""How the build chooses a compiler for AMD's GPUs, among scripts that refuse what real compilers refuse."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hip_runtimes import ROOT, compile_with

CMAKE = shutil.which("cmake")
pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs CMake")
ALL = "gfx90a, gfx942, gfx950, gfx1100, gfx1101, gfx1200, gfx1201"


def write_compiler(path, refuses="nothing", error="unsupported HIP gpu architecture"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\ncase "$*" in *{refuses}*) echo "clang: error: {error}" >&2; exit 1;; esac\n')
    path.chmod(0o755)
    return path


@pytest.fixture
def configure(tmp_path):
    """Runs backends/CMakeLists.txt as a script, whose commands make no targets and note the last rule."""
    idle = "add_library target_include_directories target_link_libraries target_link_options "
    idle += "target_compile_definitions set_target_properties set_source_files_properties"
    script = "cmake_minimum_required(VERSION 3.25)\n"
    script += "".join(f"function({name})\nendfunction()\n" for name in idle.split())
    script += 'function(add_custom_command)\nfile(WRITE rule "${ARGV}")\nendfunction()\n'
    script += f"set(CMAKE_CURRENT_SOURCE_DIR {ROOT}/backends)\ninclude({ROOT}/backends/CMakeLists.txt)\n"
    (tmp_path / "configure.cmake").write_text(script)

    def run(*options, launcher=(), **environment):
        command = [*launcher, CMAKE, "-DFST_CUDA=OFF", *options, "-P", "configure.cmake"]
        environment = {"PATH": str(tmp_path / "bin")} | environment
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.mark.parametrize("place", ["llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/amdclang++"])
def test_the_layouts_of_rocm_and_therock(configure, tmp_path, place):
    compiler = write_compiler(tmp_path / "rocm" / place)
    status, output = configure(ROCM_PATH=str(tmp_path / "rocm"))
    assert status == 0 and f"with {compiler} for {ALL}" in output


def test_therocks_wheels(configure, tmp_path):
    write_compiler(tmp_path / "bin/rocm-sdk")
    write_compiler(tmp_path / "lib/python3.12/site-packages/_rocm_sdk_core/lib/llvm/bin/clang++")
    assert f"_rocm_sdk_core/lib/llvm/bin/clang++ for {ALL}" in configure()[1]


def test_the_compiler_that_builds_the_most_is_taken(configure, tmp_path):
    write_compiler(tmp_path / "rocm/llvm/bin/clang++", refuses="gfx950")
    write_compiler(tmp_path / "bin/clang++-20")
    assert f" for {ALL}" in configure(ROCM_PATH=str(tmp_path / "rocm"))[1]


def test_an_architecture_that_the_compiler_lacks_is_an_error_only_if_it_was_demanded(configure, tmp_path):
    options = [f"-DFST_HIP_COMPILER={write_compiler(tmp_path / 'clang++', refuses='gfx950')}", "-DFST_HIP=ON"]
    status, output = configure(*options)
    assert status == 0 and f"for {ALL.replace('gfx950, ', '')}" in output
    assert "cannot build gfx950 (unsupported HIP gpu architecture)" in output
    status, output = configure(*options, "-DFST_HIP_ARCHS=gfx942;gfx950")
    assert status != 0 and "cannot build gfx950" in output


@pytest.mark.parametrize("vendor", [["-D__HIP__", "-D__clang_major__=20"], []], ids=["hip", "cuda"])
def test_the_kernels_are_built_again_after_a_change_to_any_header(configure, tmp_path, vendor):
    """clang 22 ignores -MD for them, and kernels that are older than their plug-in give wrong results."""
    configure(f"-DFST_HIP_COMPILER={write_compiler(tmp_path / 'clang++')}")
    rule = (tmp_path / "rule").read_text().split(";")
    named = {
        (ROOT / "backends" / name).resolve() for name in rule[rule.index("DEPENDS") : rule.index("COMMAND")]
    }
    compile_with("-xc++", *vendor, "-MM", "-MF", tmp_path / "used", ROOT / "backends/gpu/kernels.cu")
    used = {Path(word).resolve() for word in (tmp_path / "used").read_text().split()[1:] if word != "\\"}
    assert ROOT / "lib/ops/op.hpp" in used and used <= named


def test_an_old_clang_leaves_the_plugin_out_with_a_reason(configure):
    if (old := shutil.which("clang++-14")) is None:
        pytest.skip("needs clang 14")
    options = [f"-DFST_HIP_COMPILER={old}", "-DFST_HIP_ARCHS=gfx90a"]
    status, output = configure(*options)
    assert status == 0 and "not building the HIP plug-in" in output and "clang 17 or later" in output
    assert configure(*options, "-DFST_HIP=ON")[0] != 0


def test_the_machines_own_gpus_are_built_for(configure, tmp_path):
    for node, version in enumerate([0, 90010, 110501, 90012]):
        (folder := tmp_path / f"class/kfd/kfd/topology/nodes/{node}").mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count 80\ngfx_target_version {version}\nvendor_id 4098\n")
    script = 'mount --bind class /sys/class && exec "$@"'
    launcher = [shutil.which("unshare") or "false", "-rm", "/bin/sh", "-c", script, "sh"]
    if subprocess.run([*launcher, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    compiler = f"-DFST_HIP_COMPILER={write_compiler(tmp_path / 'clang++')}"
    assert f"for {ALL}, gfx1151, gfx90c" in configure(compiler, launcher=launcher, PATH="/usr/bin:/bin")[1]
