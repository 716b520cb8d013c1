"""The Python module against the command, safetensors and PyTorch."""

import json
import random
import shutil
import zlib

import numpy as np
import pytest
from harness import DEVICE, crc, write_safetensors

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

import safetensors.torch
import torch

import fstload.torch

TORCH_DEVICE = torch.device(DEVICE.replace("rocm", "cuda"))
TORCH_DTYPES = [
    getattr(torch, name)
    for names in (
        "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64",
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2",
    )
    for name in names.split()
]


def random_tensor(dtype, shape):
    size = int(np.prod(shape)) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    generator = torch.Generator().manual_seed(size)
    raw = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).reshape(shape)


def bytes_of(tensor):
    if tensor.numel() == 0:
        return b""
    return tensor.contiguous().reshape(-1).view(torch.uint8).cpu().numpy().tobytes()


def contents(state):
    return {name: (t.dtype, tuple(t.shape), bytes_of(t)) for name, t in state.items()}


def loaded(state):
    assert {tensor.device.type for tensor in state.values()} == {TORCH_DEVICE.type}
    return contents(state)


@pytest.fixture(scope="module")
def every_dtype(tmp_path_factory):
    path = tmp_path_factory.mktemp("dtypes") / "model.safetensors"
    tensors = {
        f"{dtype}.{shape}.é": random_tensor(dtype, shape)
        for dtype in TORCH_DTYPES
        for shape in [(), (0,), (3, 0, 2), (7,), (3, 1, 5)]
        if shape or dtype != torch.float4_e2m1fn_x2
    }
    safetensors.torch.save_file(tensors, path)
    return path, tensors


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder with a few of a Llama's tensors, and those tensors."""
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    tensors = {
        "model.layers.0.mlp.up_proj.weight": torch.randn(8, 256),
        "model.layers.0.mlp.down_proj.weight": torch.randn(256, 8),
        "model.norm.weight": torch.randn(256),
    }
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 8}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, {name: tensor.to(TORCH_DEVICE) for name, tensor in tensors.items()}


def test_every_dtype_and_shape_comes_through_every_door(every_dtype):
    path, tensors = every_dtype
    expected = contents(tensors)
    assert loaded(fstload.torch.load_file(path, str(TORCH_DEVICE))) == expected
    assert loaded(fstload.torch.load_file(filename=str(path), device=TORCH_DEVICE)) == expected
    assert loaded(dict(fstload.torch.iterate(path, DEVICE, budget="16KiB"))) == expected
    assert loaded(fstload.torch.load(path, DEVICE, allocator="torch")) == expected
    assert loaded(fstload.safe_open(path, "pt", TORCH_DEVICE).get_tensors()) == expected
    state = {name: torch.empty_like(tensor, device=TORCH_DEVICE) for name, tensor in tensors.items()}
    assert fstload.torch.load_into(state, path) == ([], []) and loaded(state) == expected
    model = fstload.load(path, device=DEVICE)
    assert loaded({name: torch.from_dlpack(tensor) for name, tensor in model.items()}) == expected
    assert {name: tensor.crc32 for name, tensor in model.items()} == {
        name: zlib.crc32(bytes_of(tensor)) for name, tensor in tensors.items()
    }


def test_load_file_equals_the_reference_and_saves_again(every_dtype, tmp_path):
    path, _ = every_dtype
    state = fstload.torch.load_file(path)
    assert type(state) is dict
    assert contents(state) == contents(safetensors.torch.load_file(path))
    safetensors.torch.save_file(state, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes()
    torch.save(state, tmp_path / "again.pt")
    assert contents(torch.load(tmp_path / "again.pt")) == contents(state)


def test_load_file_reads_one_shard_alone(tmp_path):
    names = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("ab", 1)}
    for name, file in names.items():
        write_safetensors(tmp_path / file, {name: ("U8", [1], b"x")})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert list(fstload.torch.load_file(tmp_path / names["b"])) == ["b"]
    assert sorted(fstload.torch.load(tmp_path, DEVICE)) == ["a", "b"]
    assert sorted(fstload.load([tmp_path / file for file in names.values()], DEVICE)) == ["a", "b"]


@pytest.mark.skipif(TORCH_DEVICE.type == "cpu", reason="needs a GPU")
def test_a_gpu_goes_by_any_of_its_pytorch_names(llama):
    for device in (0, "cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0)):
        state = fstload.torch.load_file(llama[0] / "model.safetensors", device)
        assert {tensor.device for tensor in state.values()} == {torch.device("cuda", 0)}


def test_arrays_share_the_loaded_memory(llama):
    tensor = fstload.load(llama[0], DEVICE)["model.norm.weight"]
    assert tensor.__dlpack_device__()[0] == {"cpu": 1, "cuda": 2, "rocm": 10}[DEVICE.split(":")[0]]
    unversioned, versioned = tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0))
    assert '"dltensor"' in repr(unversioned) and '"dltensor_versioned"' in repr(versioned)
    first, second = torch.from_dlpack(unversioned), torch.from_dlpack(versioned)
    first.fill_(3)
    assert first.data_ptr() == second.data_ptr() and second.eq(3).all()
    for request in ({"copy": True}, {"dl_device": (4, 0)}):
        with pytest.raises(BufferError, match="shares tensors"):
            tensor.__dlpack__(**request)


def test_numpy_reads_any_dtype_as_unsigned(tmp_path):
    data = random.Random(0).randbytes(12)
    shapes = {"BF16": (2, 3), "F8_E4M3": (2, 6), "F4": (2, 12), "F6_E2M3": (2, 8), "F32": (3,)}
    tensors = {dtype: (dtype, shape, data) for dtype, shape in shapes.items()}
    path = write_safetensors(tmp_path / "m.safetensors", {**tensors, "odd": ("F4", (2, 3), b"abc")})
    model = fstload.load(path, "cpu")
    arrays = {dtype: np.from_dlpack(model[dtype].as_unsigned()) for dtype in shapes}
    assert {array.tobytes() for array in arrays.values()} == {data}
    assert [array.shape for array in arrays.values()] == [(2, 3), (2, 6), (2, 6), (2, 6), (3,)]
    assert np.from_dlpack(model["F32"]).dtype == np.float32
    with pytest.raises(BufferError, match=r"'odd'.*inside a byte"):
        model["odd"].__dlpack__()
    with pytest.raises(fstload.UsageError, match=r"cannot take .*F6_E2M3"):
        fstload.torch.load(path, DEVICE, include="F6*")


@pytest.mark.parametrize("allocator", ["fst", "torch"])
def test_padded_rows_keep_their_stride_and_values(llama, tmp_path, allocator):
    shutil.copy(llama[0] / "config.json", tmp_path)
    tensors = {
        "model.layers.0.mlp.up_proj.weight": random_tensor(torch.float8_e4m3fn, (8, 512)),
        "model.layers.1.mlp.experts.down_proj": random_tensor(torch.bfloat16, (2, 3, 256)),
    }
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    state = fstload.torch.load(tmp_path, DEVICE, pad_rows=True, allocator=allocator)
    assert [state[name].stride() for name in tensors] == [(768, 1), (3 * 384, 384, 1)]
    assert loaded(state) == contents(tensors)


def test_pytorchs_allocator_gives_each_tensor_its_own_memory(llama):
    options = {"tp": 2, "rank": 1, "dtype": "bf16"}
    state = fstload.torch.load(llama[0], DEVICE, allocator="torch", **options)
    for tensor in state.values():
        assert tensor.untyped_storage().resizable() and tensor.untyped_storage().nbytes() == tensor.nbytes
    assert loaded(state) == contents(fstload.torch.load(llama[0], DEVICE, **options))


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"include": None, "exclude": []}, ["a", "b", "b*"]),
        ({"include": []}, []),
        ({"include": iter(["b*"])}, ["b", "b*"]),
        ({"include": lambda name: name == "b*"}, ["b*"]),
        ({"include": lambda name: False}, []),
        ({"include": "b*", "exclude": lambda name: name == "b"}, ["b*"]),
        ({"include": str.isalpha, "exclude": "a"}, ["b"]),
        ({"names": {"a", "b*"}}, ["a", "b*"]),
        ({"names": ["a", "b*"], "include": str.isalpha}, ["a"]),
    ],
)
def test_tensors_are_chosen_by_pattern_name_or_callable(tmp_path, options, chosen):
    tensors = {name: ("U8", [1], b"x") for name in ("a", "b", "b*")}
    path = write_safetensors(tmp_path / "m.safetensors", tensors)
    assert list(fstload.torch.load(path, DEVICE, **options)) == chosen
    if not chosen:
        assert list(fstload.iterate(path, DEVICE, **options)) == []
        assert fstload.torch.load(path, DEVICE, allocator="torch", **options) == {}


def test_options_and_report_are_the_commands(fst, llama, tmp_path):
    folder, manifest = llama[0], tmp_path / "manifest.json"
    patterns = ["*.up_proj.*", "*.norm.*"]
    model = fstload.load(
        folder, TORCH_DEVICE, tp=2, rank=1, dtype=np.float16, include=patterns, check_finite=True,
        chunk_size=8192, write_manifest=manifest, variant=None,
    )  # fmt: skip
    expected = fst.report(
        folder, "--tp", 2, "--rank", 1, "--dtype", "f16", "--include", patterns[0], "--include", patterns[1],
        "--chunk-size", "8KiB", "--check", manifest,
    )  # fmt: skip
    assert {name: (t.dtype, list(t.shape), f"{t.crc32:08x}", t.rank) for name, t in model.items()} == {
        t["name"]: (t["dtype"], t["shape"], t["crc32"], 1) for t in expected["ranks"][0]["tensors"]
    }
    assert len(model) == 2 and model.report.keys() == expected.keys()
    for key in ("bytes_loaded", "chunk_size", "proof", "tp", "version"):
        assert model.report[key] == expected[key]
    assert fstload.__version__ == expected["version"] and "GB/s" in model.summary


def test_several_ranks_are_never_mistaken_for_one(llama):
    folder, tensors = llama
    name = "model.layers.0.mlp.down_proj.weight"
    model = fstload.load(folder, DEVICE, tp=2)
    shards = [fstload.torch.state_dict(model.ranks[rank])[name] for rank in (0, 1)]
    assert torch.equal(torch.cat(shards, dim=1), tensors[name])
    assert torch.equal(fstload.torch.load(folder, DEVICE, tp=2, rank=1)[name], shards[1])
    assert {(t.rank, t.crc32) for key, t in fstload.iterate(folder, DEVICE, tp=2) if key == name} == {
        (rank, int(crc(bytes_of(shards[rank])), 16)) for rank in (0, 1)
    }
    with pytest.raises(fstload.UsageError, match=r"model\.ranks"):
        model[name]
    for door in (fstload.torch.load, fstload.torch.iterate):
        with pytest.raises(fstload.UsageError, match="rank=R"):
            door(folder, DEVICE, tp=2)


@pytest.mark.parametrize("budget", [1, "1MiB", "1GiB"])
def test_an_iterator_reports_on_all_its_batches(fst, llama, tmp_path, budget):
    folder, tensors = llama
    fst.report(folder, "--save", tmp_path / "saved")
    weights = fstload.iterate(tmp_path / "saved", DEVICE, budget=budget, check_finite=True)
    assert len(list(weights)) == len(tensors)
    assert sorted(weights.report["checks"]) == [
        f"{len(tensors)} stored checksums matched",
        "no NaN or infinity",
    ]


@pytest.mark.parametrize("option", ["dry_run", "stream"])
def test_tensors_that_are_not_resident_say_so(llama, option):
    tensor = fstload.load(llama[0], DEVICE, **{option: True})["model.norm.weight"]
    assert tensor.shape == (256,)
    with pytest.raises(BufferError, match="not in memory"):
        torch.from_dlpack(tensor)


def test_errors_are_typed_and_carry_the_commands_message(fst, tmp_path):
    nan = write_safetensors(tmp_path / "nan.safetensors", {"w": ("F32", [1], b"\xff" * 4)})
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes(nan.read_bytes()[:-1])
    for error, path, options in [
        (fstload.UsageError, nan, {"io": "pigeon"}),
        (fstload.CheckpointError, cut, {}),
        (fstload.UnavailableError, nan, {"device": "cuda:63"}),
    ]:
        with pytest.raises(error) as raised:
            fstload.load(path, **{"device": DEVICE, **options})
        arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
        assert str(raised.value) in fst.error(error.exit_code, path, *arguments)
    with pytest.raises(fstload.IntegrityError, match="'w'"):
        fstload.load(nan, DEVICE, check_finite=True)
    with pytest.raises(fstload.IntegrityError, match="'w'"):
        list(fstload.iterate(nan, DEVICE, check_finite=True))
    with pytest.raises(fstload.TooSlowError):
        fstload.load(nan, DEVICE, min_gbps=1e6)
    with pytest.raises(FileNotFoundError, match="absent") as raised:
        fstload.torch.load_file(tmp_path / "absent.safetensors")
    assert isinstance(raised.value, fstload.CheckpointError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colour": "red"}, "no option 'colour'"),
        ({"tp": [2, 4]}, "tp takes one value"),
        ({"dtype": torch.int8}, "choose from f32"),
        ({"rules": "a\0b"}, "null character"),
        ({"budget": -1}, "budget cannot be '-1'"),
        ({"budget": 0}, "budget cannot be '0'"),
        ({"save": "anywhere"}, "whole load"),
    ],
)
def test_wrong_options_are_refused(llama, options, message):
    with pytest.raises(fstload.UsageError, match=message):
        fstload.iterate(llama[0], DEVICE, **options)


def test_a_reports_warnings_become_python_warnings(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"mystery": ("U8", [2048, 2048], bytes(1 << 22))})
    for door in (fstload.load, fstload.torch.load, fstload.torch.iterate):
        with pytest.warns(fstload.LoadWarning, match="mystery") as caught:
            dict(door(path, DEVICE, tp=2, rank=0))
        assert [warning.filename for warning in caught] == [__file__]


def test_what_cannot_give_an_array_says_so(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"w": ("U8", [2], b"ab")})
    with pytest.raises(TypeError, match="from_dlpack"):
        np.asarray(fstload.load(path, device=DEVICE)["w"])
    with pytest.raises(fstload.UsageError, match="no state dict"):
        fstload.torch.load(path, TORCH_DEVICE, stream=True)
