"""Forks, and the end of the interpreter. Each test is a program of its own."""

import random
import subprocess
import sys
import textwrap

import pytest
from harness import DEVICE, write_safetensors

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

PRELUDE = f"""
import gc, os, signal, sys, threading, time, warnings, zlib
import fstload, numpy
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
path, device = sys.argv[1], {DEVICE!r}
slowly = dict(chunk_size="4KiB", threads=1, queue_depth=1)

def copies():
    return [(name, numpy.empty(t.shape, "u1")) for name, t in fstload.open(path).tensors.items()]

def in_child(work):
    \"""The child ends as a program does, with its exit handlers and destructors.\"""
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        sys.exit()
    print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

def refused(call):
    try:
        call()
    except fstload.UsageError as error:
        print("refused", "fork" in str(error), flush=True)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the words that a program prints, which must end well and without a complaint."""
    noise = random.Random(0).randbytes(1 << 20)
    path = tmp_path_factory.mktemp("processes") / "model.safetensors"
    write_safetensors(path, {f"t{i:02}": ("U8", [len(noise)], noise) for i in range(32)})

    def words_of(program):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return " ".join(done.stdout.split())

    return words_of


def test_a_child_may_drop_a_model_after_starting_a_thread(run):
    program = """
        models = [fstload.load(path, device)]
        def drop():
            threading.Thread(target=time.sleep, args=[0.2]).start()
            models.clear()
            gc.collect()
        in_child(drop)
        print(len(models[0]))
    """
    assert run(program) == "child 0 32"


@pytest.mark.parametrize("ending", ["None", "tensors.close()"])
def test_a_child_cannot_use_its_parents_iterator_but_may_end(run, ending):
    program = f"""
        tensors = fstload.iterate(path, device, budget="3MiB")
        next(tensors)
        in_child(lambda: (refused(lambda: next(tensors)), {ending}))
        print(len(list(tensors)))
    """
    assert run(program) == "refused True child 0 31"


def test_a_child_cannot_use_its_parents_transfer_but_may_end(run):
    program = """
        transfer, wanted = fstload.open(path).transfer("cpu", **slowly), copies()
        transfer.add(wanted)
        waiting, forked = threading.Event(), threading.Event()
        waiter = threading.Thread(target=transfer.wait, args=[lambda *_: (waiting.set(), forked.wait())])
        waiter.start()
        waiting.wait()
        in_child(lambda: (refused(transfer.wait), refused(lambda: transfer.add([])), transfer.close()))
        forked.set()
        waiter.join()
        print({zlib.crc32(array) for _, array in wanted} == {fstload.load(path, "cpu")["t00"].crc32})
    """
    assert run(program) == "refused True refused True child 0 True"


def test_a_child_may_read_through_its_parents_safe_open(run):
    program = """
        handle = fstload.safe_open(path, "numpy")
        first = handle.get_tensor("t00")
        in_child(lambda: print((handle.get_tensor("t01") == first).all(), flush=True))
        print((handle.get_tensor("t02") == first).all())
    """
    assert run(program) == "True child 0 True"


@pytest.mark.parametrize(
    "work",
    [
        "fstload.load(path, device, **slowly)",
        "fstload.load(path, device, progress=lambda *_: time.sleep(0.01), **slowly)",
        "fstload.load(path, device, progress=lambda *_: [time.sleep(0.01) for _ in range(9999)], **slowly)",
        "list(fstload.iterate(path, device, budget='2MiB', **slowly))",
        "fstload.open(path).read_into(copies(), **slowly)",
    ],
)
def test_a_program_may_end_while_daemon_threads_load(run, work):
    program = f"""
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)  # while the interpreter shuts down, so that the threads ask for the GIL then
        def load_for_ever():
            while True:
                {work}
        fstload.load(path, device)
        sys.modules["lingering"] = type(sys)("lingering")
        sys.modules["lingering"].thing = SlowToGo()
        for _ in range(2):
            threading.Thread(target=load_for_ever, daemon=True).start()
        time.sleep(0.1)
        print("ending")
    """
    assert run(program) == "ending"


def test_the_main_thread_may_load_in_an_exit_handler(run):
    program = """
        import atexit
        atexit._run_exitfuncs()  # as if the next handler had been registered before fstload's
        atexit.register(lambda: print(len(fstload.load(path, device))))
    """
    assert run(program) == "32"


def test_an_iterator_with_a_tiny_budget_gives_every_one_of_many_tensors(run):
    program = """
        import safetensors.numpy
        arrays = {f"n{i:05}": numpy.arange(i, i + 3) for i in range(3000)}
        safetensors.numpy.save_file(arrays, path + ".many")
        found = [(name, tensor.crc32) for name, tensor in fstload.iterate(path + ".many", device, budget=1)]
        print(found == [(name, zlib.crc32(array)) for name, array in arrays.items()])
    """
    assert run(program) == "True"
