"""Whatever loading code does, it ends as it would have with safetensors' tensors. None of this uses vLLM."""

import ctypes
import gc
import os
import random
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fstload
from fstload._recording import Recorder, unobserved
from fstload._recording.views import View, through_clone

SHAPE = (24, 32)


@pytest.fixture(scope="module", params=["plain", "packed"])
def path(request, tmp_path_factory):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(SHAPE, generator=generator) for name in "ab"}
    tensors |= {"empty": torch.empty(0, 4), "scalar": torch.tensor(3.0)}
    path = tmp_path_factory.mktemp("recorder") / "model.safetensors"
    save_file(tensors, path)
    if request.param == "plain":
        return path
    fstload.load(path, "cpu", save=path.parent / "packed", pack=True)
    return path.parent / "packed"


def load_file(path):
    return safetensors.torch.load_file(path.with_name("model.safetensors"))


def record(path, code):
    """Runs `code(memory, a, b)` both ways, and compares the memory and what it returns."""
    expected, memory = torch.zeros(SHAPE), torch.zeros(SHAPE)
    plain = {name: tensor.clone() for name, tensor in load_file(path).items()}
    expected_result = code(expected, plain["a"], plain["b"])
    recorder = Recorder({})
    with recorder.recording():
        tensors = dict(recorder.tensors(fstload.open(path)))
        result = code(memory, tensors["a"], tensors["b"])
    assert torch.equal(memory.view(torch.uint8), expected.view(torch.uint8))
    torch.testing.assert_close(result, expected_result, rtol=0, atol=0)
    return recorder.totals


def write(destination, source):
    destination.copy_(source)


def assign(destination, index, source):
    destination[index] = source


def read_through_address(tensor):
    return list((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def on_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


RECORDED = {
    "whole": lambda m, a, b: write(m, a),
    "columns": lambda m, a, b: write(m[:, 8:16], a.narrow(1, 3, 8)),
    "without blocking": lambda m, a, b: [m[:8].copy_(a[:8], True), m[8:].copy_(b[8:], non_blocking=True)],
    "transposed": lambda m, a, b: write(m[:, :24], a[:, 4:28].t()),
    "broadcast": lambda m, a, b: write(m, a[3]),
    "assigned": lambda m, a, b: assign(m, 5, a[7]),
    "chunks": lambda m, a, b: [write(*pair) for pair in zip(m.chunk(3), a.chunk(3)[::-1], strict=True)],
    "other type": lambda m, a, b: write(m.view(torch.uint8)[:, :64], a.view(torch.uint8)[:, 64:]),
    "cast": lambda m, a, b: write(m[:, :16].view(torch.bfloat16), a),
    "overwritten": lambda m, a, b: [write(m, a), write(m[4:9], b[:5]), write(m[8:], a[:16])],
    "made contiguous": lambda m, a, b: write(m[:16, :24], a.t().contiguous()[8:24]),
    "cloned twice": lambda m, a, b: write(m[:8], a.t().contiguous().t().contiguous()[16:].clone()),
    "permuted rows": lambda m, a, b: write(m[:12], a.view(2, 6, 2, 32).transpose(1, 2).reshape(SHAPE)[12:]),
    "rehearsed": lambda m, a, b: [write(torch.empty(SHAPE, device="meta"), a), write(m, a)],
    "then read": lambda m, a, b: [write(m, a), m.sum()],
    "then changed": lambda m, a, b: [write(m, a), write(m, -torch.exp(m))],
    "then padded": lambda m, a, b: [write(m, a), assign(m, slice(20, None), 0)],
    "then listed": lambda m, a, b: [write(m, a), m.tolist()],
    "then as elements": lambda m, a, b: [write(m, a), torch.tensor([m[0, 0], m[1, 1]])],
    "then in NumPy": lambda m, a, b: [write(m, a), m.numpy().copy()],
    "then through DLPack": lambda m, a, b: [write(m, a), numpy.from_dlpack(m).copy()],
    "then by address": lambda m, a, b: [write(m, a), read_through_address(m)],
    "then in a list": lambda m, a, b: [write(m, a), torch.cat([m, m])],
    "then as out": lambda m, a, b: [write(m, a), torch.ones(SHAPE, out=m)],
    "then reshaped": lambda m, a, b: [write(corner := m[:8, :8], a[:8, :8]), corner.t_()],
}
UNRECORDED = {
    "computed": lambda m, a, b: write(m, a * 2 + b),
    "changed first": lambda m, a, b: [a[3].zero_(), write(m, a)],
    "changed in NumPy": lambda m, a, b: [a.numpy().fill(1), write(m, a)],
    "changed after": lambda m, a, b: [write(m, a), a.zero_()],
    "one source into another": lambda m, a, b: [write(a, b), write(m, a)],
    "to integers": lambda m, a, b: write(m.view(torch.int32), a),
    "one value": lambda m, a, b: assign(m, (2, 2), a[1, 1]),
    "negated view": lambda m, a, b: [write(m[:8], a[:8]._neg_view()), write(m[8:]._neg_view(), b[8:])],
    "clone changed": lambda m, a, b: [clone := a.clone(), clone.mul_(2), write(m, clone)],
    "clone written": lambda m, a, b: [clone := a.clone(), write(clone[:4], b[:4]), write(m, clone)],
    "clone of what changes": lambda m, a, b: [clone := a.clone(), a.zero_(), write(m, clone + a)],
    "clone kept": lambda m, a, b: a.t().contiguous()[3:],
    "clone as a parameter": lambda m, a, b: torch.nn.Parameter(a.t().contiguous()).data,
    "clone as elements": lambda m, a, b: torch.tensor(list(a[0].clone())),
    "clone by address": lambda m, a, b: read_through_address(a.t().contiguous()),
    "clone across rows": lambda m, a, b: write(m.view(-1)[:40], a.t().contiguous().view(-1)[10:50]),
    "clone on a thread": lambda m, a, b: [clone := a.clone(), on_thread(lambda: write(m, clone))],
}


@pytest.mark.parametrize("case", RECORDED)
def test_fst_makes_the_copies(path, case):
    totals = record(path, RECORDED[case])
    assert totals.sum_of("bytes_loaded") > 0
    assert totals.unrecorded == {}


@pytest.mark.parametrize("case", UNRECORDED)
def test_the_rest_gets_real_data(path, case):
    assert record(path, UNRECORDED[case]).unrecorded


def test_a_running_pool_ends_the_recording(path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def code(memory, a, b):
            memory.copy_(a)
            pool.submit(lambda: (memory.mul_(2), b.add_(1))).result()
            memory[:4].copy_(b[:4])

        assert record(path, code).handed_over


def test_a_new_tensor_at_a_dead_clone_s_address_is_its_own(path):
    def code(memory, a, b):
        for row in range(SHAPE[0]):
            a.clone()
            memory[row].copy_(torch.full(SHAPE, float(row))[0])

    record(path, code)


def test_an_error_leaves_pytorch_as_it_was(path):
    before = dict(vars(torch.Tensor)), threading.Thread.start, gc.get_threshold()
    recorder = Recorder({})
    with pytest.raises(RuntimeError, match="size"), recorder.recording():
        tensors = dict(recorder.tensors(fstload.open(path)))
        torch.zeros(5, 5).copy_(tensors["a"])
    assert (dict(vars(torch.Tensor)), threading.Thread.start, gc.get_threshold()) == before
    left = load_file(path)["a"] if path.is_file() else torch.zeros(SHAPE)  # a packed one was never read
    assert torch.equal(torch.zeros(SHAPE).copy_(tensors["a"]), left)
    assert tensors["scalar"].item() == 3
    assert tensors["empty"].shape == (0, 4)


def test_copies_are_complete_once_the_tensors_run_out(path):
    """ctypes stands for a kernel that reads memory unseen."""
    memory = torch.zeros(SHAPE)
    unseen = (ctypes.c_float * memory.numel()).from_address(memory.data_ptr())
    recorder = Recorder({})
    with recorder.recording():
        for name, tensor in recorder.tensors(fstload.open(path)):
            if name == "a":
                memory.copy_(tensor)
        values = list(unseen)
    assert values == load_file(path)["a"].flatten().tolist()
    assert not recorder.totals.unrecorded


def test_another_mode_sees_every_operation(path):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    def code(memory, a, b):
        memory.copy_(a)
        with Count():
            memory[:4].copy_(b[:4].clone())
            memory.mul_(2)

    seen = []
    record(path, code)
    assert seen.count(torch.ops.aten.copy_.default) == seen.count(torch.ops.aten.clone.default) == 2


def test_a_function_mode_may_change_a_copy(path):
    class Double(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.Tensor.copy_:
                return function(arguments[0], arguments[1] * 2)
            return function(*arguments, **keywords or {})

    def code(memory, a, b):
        with Double():
            memory.copy_(a)

    assert record(path, code).unrecorded


def test_a_copy_counts_as_a_change(path):
    record(path, lambda m, a, b: [m.copy_(a)._version, m.copy_(b, non_blocking=True)._version])


def test_only_young_garbage_is_collected_meanwhile():
    def note(phase, details):
        generations.add(details["generation"])

    generations, count = set(), len(gc.get_objects())
    gc.callbacks.append(note)
    try:
        with Recorder({}).recording():
            generations.clear()
            kept = [[] for _ in range(count)]
            seen = set(generations)
            kept.clear()
    finally:
        gc.callbacks.remove(note)
    assert seen == {0, 1}


def test_a_subclass_may_wrap_memory_that_copies_are_owed_to(path):
    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

        def __init__(self, inner):
            self.wrapped = inner

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
            return function(*(getattr(each, "wrapped", each) for each in arguments), **keywords or {})

        __torch_function__ = torch._C._disabled_torch_function_impl

    def code(memory, a, b):
        wrapper = Wrapper(memory)
        memory.copy_(a)
        total = wrapper.sum()
        wrapper.copy_(b)
        return total

    record(path, code)


def test_a_custom_operation_gets_real_data(path):
    @torch.library.custom_op("fst_test::first", mutates_args=())
    def first(tensor: torch.Tensor) -> torch.Tensor:
        return torch.tensor(read_through_address(tensor)[0])

    record(path, lambda m, a, b: [write(m, a), first(m), first(b.t().contiguous())])


def test_tensors_outside_a_recording_or_kept_beyond_it_have_their_data(path):
    torch.testing.assert_close(
        dict(Recorder({}).tensors(fstload.open(path))), load_file(path), rtol=0, atol=0
    )
    record(path, lambda m, a, b: a[3:])


def test_a_packed_tensor_is_freed_when_it_is_dropped_and_closed_until_it_is_read(tmp_path):
    save_file({name: torch.ones(SHAPE) for name in "abc"}, tmp_path / "model.safetensors")
    fstload.load(tmp_path, "cpu", save=tmp_path / "packed", pack=True)
    recorder, storages = Recorder({}), []
    with recorder.recording(), tempfile.TemporaryFile() as file:
        for _, tensor in recorder.tensors(fstload.open(tmp_path / "packed")):
            assert [storage() for storage in storages] == [None] * len(storages)
            with unobserved():
                storages.append(weakref.ref(tensor.untyped_storage()))
                unseen = (ctypes.c_float * 1).from_address(tensor.data_ptr())
            with pytest.raises(OSError, match="Bad address"):
                os.write(file.fileno(), unseen)
            assert tensor.sum() == tensor.numel() and unseen[0] == 1
    assert len(storages) == 3


def test_inference_mode(path):
    with torch.inference_mode():
        assert record(path, RECORDED["made contiguous"]).unrecorded == {}
        record(path, UNRECORDED["clone kept"])


def random_view(rng, tensor):
    for _ in range(rng.randrange(5)):
        dim = rng.randrange(tensor.dim())
        size = tensor.shape[dim]
        match rng.randrange(5):
            case 0:
                start = rng.randrange(size)
                tensor = tensor.narrow(dim, start, rng.randint(1, size - start))
            case 1:
                tensor = tensor.transpose(0, dim)
            case 2:
                tensor = tensor[:: rng.randint(1, 3)]
            case 3:
                tensor = tensor.unflatten(dim, (rng.choice([n for n in (1, 2, 3) if size % n == 0]), -1))
            case 4 if tensor.is_contiguous():
                tensor = tensor.view(-1)
    return tensor


def test_views_of_clones_name_the_right_elements():
    def view_of(tensor):
        return View(tensor.storage_offset(), tensor.shape, tensor.stride())

    rng, base, answered = random.Random(0), torch.arange(4 * 6 * 12), 0
    for _ in range(5000):
        original = random_view(rng, base.view(4, 6, 12))
        clone = original.clone(memory_format=rng.choice([torch.contiguous_format, torch.preserve_format]))
        view = random_view(rng, clone)
        if found := through_clone(view_of(original), clone.stride(), view_of(view)):
            assert torch.equal(
                base.as_strided(found.shape, found.strides, found.offset), view.view(found.shape)
            )
            answered += 1
    assert answered > 4500
