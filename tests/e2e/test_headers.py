"""Headers are accepted and refused as the safetensors package does, and a refusal says why."""

import gzip
import io
import json
import math
import pickle
import random
import struct
import zipfile

import pytest
import safetensors
from checkpoints import assert_mentions, load, weights, write_sharded
from harness import BITS, crc, file_bytes, listed, summary, write_safetensors


def entry(name="w", dtype="U8", shape="4", offsets="0,4", more=""):
    return f'"{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]{more}}}'


def of(*members, data=4):
    return file_bytes("{" + ",".join(members) + "}", bytes(range(2, 2 + data)))


def nested(levels):
    return ',"x":' + "[" * levels + "]" * levels


W = entry()
ACCEPTED = {
    "blanks around": file_bytes(" \t\r\n{\n" + W + "\n} \t\r\n", b"abcd"),
    "nothing": of(data=0),
    "metadata only": of('"__metadata__":{"a":"b"}', data=0),
    "null metadata last": of(W, '"__metadata__":null'),
    "repeated metadata key": of('"__metadata__":{"a":"1","a":"2"}', W),
    "last entry wins": of(entry(dtype="F32", shape="9", offsets="7,3"), W),
    "unknown fields": of(entry(more=',"x":{"y":[1.5,null,true,"z",-1,1' + "0" * 30 + ']},"x":2')),
    "deepest nesting": of(entry(more=nested(125))),
    "field order and escapes": of('"w":{"data_offsets":[0,4],"sh\\u0061pe":[4],"dtype":"U\\u0038"}'),
    "offset order": of(entry("b", shape="1", offsets="3,4"), entry("a", shape="3", offsets="0,3")),
    "scalar": of(entry(dtype="F32", shape="")),
    "empty on boundaries": of(
        entry("z", shape="0", offsets="4,4"), W, entry("a", shape="3,0", offsets="0,0")
    ),
    "zero before overflow": of(entry(shape=f"0,{2**32},{2**64 - 1}", offsets="0,0"), data=0),
    "rank 70": of(entry(shape="1," * 69 + "4")),
    "odd names": of(entry("", shape="2", offsets="0,2"), entry("a/\\n\\u0000é", shape="2", offsets="2,4")),
    "unaligned": of(entry("a", shape="1", offsets="0,1"), entry("b", "F32", "1", "1,5"), data=5),
    "sub-byte rows": of(entry(dtype="F4", shape="2,3", offsets="0,3"), data=3),
    "any BOOL byte": of(entry(dtype="BOOL")),
    **{
        f"length starts like {kind}": file_bytes(("{" + W + "}").ljust(length), b"abcd")
        for kind, length in {"JSON": 0x7B, "HTML": 0x3C, "a pickle": 0x280}.items()
    },
}
REFUSED = {
    "empty file": (b"", "empty"),
    "seven bytes": (b"\1" * 7, "too small"),
    "header past the end": (struct.pack("<Q", 99) + b"{}", "truncated"),
    "NUL padding": (file_bytes("{}\0\0"), "NUL"),
    "byte order mark": (file_bytes("\ufeff{}"), "byte order mark"),
    "trailing comma": (of(W, ""), "not valid JSON"),
    "array": (file_bytes("[]"), "not a JSON object"),
    "two objects": (file_bytes("{}{}"), "more follows"),
    "bad UTF-8": (of(W).replace(b'"w"', b'"\xff"'), "not valid JSON"),
    "lone high surrogate": (of(entry("\\ud800")), "not valid JSON"),
    "lone low surrogate": (of(entry("\\udc00")), "not valid JSON"),
    "unpaired surrogate": (of(entry("\\ud800\\u0041")), "not valid JSON"),
    "raw control character": (of(entry("\x01")), "not valid JSON"),
    **{
        f"metadata value {value}": (of(f'"__metadata__":{{"k":{value}}}', W), "'k' is not a valid string")
        for value in ["1", "true", "null", "{}"]
    },
    "metadata as a list": (of('"__metadata__":[]', W), "not an object"),
    "metadata twice": (of('"__metadata__":null', W, '"__metadata__":{}'), "twice"),
    "replaced entry is broken": (of(entry(dtype="X"), W), "'w': its dtype 'X'"),
    "replaced entry leaves a hole": (of(W, entry(offsets="4,8"), data=8), "hole"),
    "repeated field": (of(entry(more=',"shape":[4]')), "shape twice"),
    "broken unknown field": (of(entry(more=',"x":[tru]')), "not valid JSON"),
    "nesting": (of(entry(more=nested(126))), "limit of 127"),
    "not an entry": (of(W, '"version":1'), "'version'"),
    "missing field": (of('"w":{"dtype":"U8","shape":[4]}'), "no data_offsets"),
    **{f"dtype {d}": (of(entry(dtype=d)), f"dtype '{d}'") for d in ["u8", "F8_E4M3FN", "C128", "I4", "U4"]},
    **{
        f"dimension {d}": (of(entry(shape=d)), f"shape has '{d}'")
        for d in ["4.0", "4e0", "-4", '"4"', "04", "-0", str(2**64), str(2**64 + 4)]
    },
    "three offsets": (of(entry(offsets="0,4,4")), "3 numbers"),
    "late start": (of(entry(offsets="1,5"), data=5), "hole"),
    "overlap": (of(W, entry("v", offsets="2,6"), data=6), "overlaps 'w'"),
    "one range twice": (of(W, entry("v")), "overlaps"),
    "backwards": (of(entry(offsets="4,0")), "before it begins"),
    "wrong length": (of(entry(dtype="F16")), "takes 8 bytes"),
    "half a byte": (of(entry(dtype="F4", shape="7")), "byte boundary"),
    "empty inside a tensor": (of(W, entry("e", shape="0", offsets="2,2")), "'e'"),
    "empty past the end": (of(W, entry("e", shape="0", offsets="5,5")), "'e'"),
    "overflow before zero": (of(entry(shape=f"{2**32},{2**32},0", offsets="0,0"), data=0), "overflows"),
    "overflow in bits": (of(entry(shape=2**61, offsets=f"0,{2**61}")), "overflows"),
}


def reference_tensors(content):
    try:
        parsed = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        return None
    return {name: (t["dtype"], list(t["shape"]), crc(t["data"])) for name, t in parsed}


def our_tensors(fst, path, content):
    """Parsing doesn't depend on the device, so these many runs stay on the CPU."""
    path.write_bytes(content)
    done = fst.run("--device", "cpu", "--json", "--list", path)
    assert done.returncode in (0, 3), (content, done.stderr)
    if done.returncode == 3:
        return None
    return listed(json.loads(done.stdout)["ranks"][0])


@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted(fst, tmp_path, case):
    expected = reference_tensors(ACCEPTED[case])
    assert expected is not None
    assert our_tensors(fst, tmp_path / "m.safetensors", ACCEPTED[case]) == expected


@pytest.mark.parametrize("case", REFUSED)
def test_refused(fst, tmp_path, case):
    content, cause = REFUSED[case]
    assert reference_tensors(content) is None
    path = tmp_path / "m.safetensors"
    path.write_bytes(content)
    message = fst.error(3, "--device", "cpu", path)
    assert message.startswith(str(path))
    assert cause in message.removeprefix(str(path))


def random_file(rng):
    members, offset = [], 0
    for _ in range(rng.randrange(5)):
        dtype = rng.choice(list(BITS))
        shape = [rng.choice([0, 1, 2, 4, 4, 8]) for _ in range(rng.randrange(3))]
        size = math.prod(shape) * BITS[dtype] // 8
        fields = [("dtype", dtype), ("shape", shape), ("data_offsets", [offset, offset + size])]
        fields += rng.choice([[], [("x", [{"y": -1.5e3}, None, True, "z"])]])
        rng.shuffle(fields)
        members.append((rng.choice(["a", "é", "😀", '"']) + str(rng.randrange(9)), dict(fields)))
        offset += size
    members += rng.choice([[], [("__metadata__", None)], [("__metadata__", {"k": "v"})]])
    rng.shuffle(members)
    text = ",".join(f"{json.dumps(k, ensure_ascii=rng.random() < 0.5)}:{json.dumps(v)}" for k, v in members)
    header = bytearray(f"{{{text}}}".encode())
    for _ in range(rng.choice([0, 1, 1, 2])):
        at = rng.randrange(len(header) + 1)
        header[at : at + rng.randrange(2)] = rng.choice(
            [b"", b" ", *(bytes([c]) for c in b'{}[],:"\\014-.e\0')]
        )
    return file_bytes(bytes(header), rng.randbytes(max(0, offset + rng.choice([0] * 18 + [1, -1]))))


def test_random_headers_agree_with_the_reference(fst, tmp_path):
    rng, accepted = random.Random(1), 0
    for _ in range(300):
        content = random_file(rng)
        expected = reference_tensors(content)
        assert our_tensors(fst, tmp_path / "m.safetensors", content) == expected, content
        accepted += expected is not None
    assert 50 < accepted < 250


def test_header_size_limit(fst, tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(file_bytes(("{" + W + "}").ljust(100_000_000), b"abcd"))
    assert load(fst, path)[0] == summary({"w": ("U8", [4], b"abcd")})
    with path.open("r+b") as file:
        file.write(struct.pack("<Q", 100_000_001))
    assert_mentions(fst.error(3, path), "too large", "100000001", "100000000")
    path.unlink()


def zip_bytes():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", "x")
    return buffer.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 548105171\n"
IMPOSTORS = {
    "Git LFS pointer": LFS_POINTER,
    "Xet pointer": b"# xet version 0\nfilesize = 10\n",
    "HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>Sign in</html>",
    "XML error page": b'<?xml version="1.0"?><Error>AccessDenied</Error>',
    "Invalid username": b'{"error":"Invalid username or password."}',
    "zip archive": zip_bytes(),
    "Python pickle": pickle.dumps({"w": [1.0]}, protocol=2),
    "GGUF file": b"GGUF\3\0\0\0" + bytes(40),
    "with gzip": gzip.compress(of(W), mtime=0),
    "macOS sidecar": b"\0\5\x16\7\0\2\0\0Mac OS X        ",
    "zero-filled": bytes(5000),
}


def test_each_impostor_is_named(fst, tmp_path):
    for i, content in enumerate(IMPOSTORS.values()):
        (tmp_path / f"{i:02}.safetensors").write_bytes(content)
    heading, *lines = fst.error(3, tmp_path).splitlines()
    assert "11 of 11 files" in heading
    for i, (line, what) in enumerate(zip(lines, IMPOSTORS, strict=True)):
        assert_mentions(line, f"{i:02}.safetensors", what)


@pytest.mark.parametrize(
    "zeroed", [slice(0, 1), slice(0, 8), slice(0, 20), slice(8, 20), slice(20, 40)], ids=str
)
def test_a_zeroed_stretch_of_a_header_is_called_that(fst, tmp_path, zeroed):
    path = write_safetensors(tmp_path / "m.safetensors", weights("a"))
    content = bytearray(path.read_bytes())
    content[zeroed] = bytes(zeroed.stop - zeroed.start)
    path.write_bytes(content)
    assert "zero" in fst.error(3, path).replace(str(path), "")


def test_a_pointer_among_shards_is_named_with_its_remedy(fst, tmp_path):
    shards = write_sharded(tmp_path, weights("a", "b"))
    shards[1].write_bytes(LFS_POINTER)
    assert_mentions(fst.error(3, tmp_path), shards[1], "git lfs pull")


def test_truncation_gives_both_sizes_and_the_first_tensor_cut_off(fst, tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", weights("a", "b", "c"))
    whole = path.read_bytes()
    path.write_bytes(whole[:-17])
    for options in [[], ["--allow-trailing-bytes"]]:
        assert_mentions(fst.error(3, path, *options), "is truncated", len(whole), len(whole) - 17, "'b'")


def test_trailing_bytes_load_only_on_request(fst, tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", weights("a"))
    path.write_bytes(path.read_bytes() + b"tail")
    assert_mentions(fst.error(3, path), "4 trailing bytes", "--allow-trailing-bytes")
    tensors, remarks = load(fst, path, "--allow-trailing-bytes")
    assert tensors == summary(weights("a"))
    assert "4 trailing bytes" in remarks


def test_a_name_cannot_act_on_the_terminal(fst, tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(of(entry("\\u001b[2J", dtype="\\u001b[0m")))
    message = fst.error(3, path)
    assert "\x1b" not in message
    assert "\\x1b[2J" in message


def test_no_output_passes_on_a_c1_or_bidirectional_control(fst, tmp_path):
    controls = "\x7f\x80\x9b\x9f\u061c\u200e\u200f\u2028\u2029\u202a\u202e\u2066\u2069"
    name = f"é{controls}\u00a0重\U0001f600"
    path = write_safetensors(tmp_path / f"{controls}.safetensors", weights(name))
    manifest = tmp_path / "manifest.json"
    report = fst.run(path, "--json", "--list", "--write-manifest", manifest, "--verbose")
    assert json.loads(report.stdout)["ranks"][0]["tensors"][0]["name"] == name
    assert json.loads(manifest.read_bytes())["tensors"][0]["name"] == name
    table = fst.run(path, "--list", "--check", manifest)
    failure = fst.run(write_safetensors(path, weights(name, seed=1)), "--json", "--check", manifest)
    assert (table.returncode, failure.returncode) == (0, 4)
    for text in [manifest.read_text(), *(run.stdout + run.stderr for run in (report, table, failure))]:
        assert not set(text) & set(controls) and "重\U0001f600" in text
