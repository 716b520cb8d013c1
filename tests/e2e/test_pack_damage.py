"""Damaged and hostile packed files exit 3 or 4."""

import json
import random
import struct

import numpy as np
import pytest
from harness import file_bytes, write_safetensors
from packed_reader import ENTRY, FRAME, GROUP, read_head
from packing import assemble, normal, packed


@pytest.fixture(scope="module")
def content(fst, tmp_path_factory):
    """A frame of each method, and a short one."""
    folder = tmp_path_factory.mktemp("damage")
    tensors = {
        "noise": ("U8", [FRAME], random.Random(0).randbytes(FRAME)),
        "fp8": ("F8_E4M3", [FRAME], normal("F8_E4M3", FRAME)),
        "f32": ("F32", [FRAME // 4], normal("F32", FRAME // 4)),
        "bf16": ("BF16", [FRAME // 2 + 3001], normal("BF16", FRAME // 2 + 3001)),
    }
    fst.report(write_safetensors(folder / "in.safetensors", tensors), "--save", folder / "out", "--pack")
    content = (folder / "out" / packed()).read_bytes()
    assert read_head(content)[2]["method"].tolist() == [0, 1, 3, 2, 2]
    return content


@pytest.fixture
def refusal(fst, tmp_path):
    def exit_code(content, *options):
        (path := tmp_path / "damaged.fstpack").write_bytes(content)
        done = fst.run(path, "--threads", 2, *options)
        assert done.returncode in (3, 4) and path.name in done.stderr, done.stderr
        return done.returncode

    return exit_code


def flipped(content, at, bit):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


def test_a_flipped_bit_in_the_head(content, refusal):
    rng, (*_, first_frame) = random.Random(1), read_head(content)
    for at in [*range(0, 32, 3), *rng.sample(range(32, 700), 4), *range(first_frame - 48, first_frame, 7)]:
        assert refusal(flipped(content, at, rng.randrange(8))) == 3


def test_a_flipped_bit_in_a_frame_even_without_verification(content, refusal):
    rng, (*_, table, start) = random.Random(2), read_head(content)
    for size in (table["groups"].astype(int) * GROUP).tolist():
        # The lengths, the lanes' ends, the rests, the lanes and the padding.
        for begin, end in (0, 128), (128, 640), (640, size // 2), (size - 600, size - 16), (size - 1, size):
            damaged = flipped(content, start + rng.randrange(begin, end), rng.randrange(8))
            assert refusal(damaged, *rng.choice([[], ["--verify", "off"], ["--stream"]])) == 4
        start += size


def test_a_file_of_another_length(content, refusal):
    *_, first_frame = read_head(content)
    for size in 0, 7, 8, 31, 32, first_frame - 1, first_frame, len(content) // 2, len(content) - 1:
        assert refusal(content[:size]) == 3
    assert refusal(content + bytes(16)) == 3


def test_a_newer_version_asks_for_an_upgrade(fst, content, tmp_path):
    (tmp_path / packed()).write_bytes(content[:8] + struct.pack("<I", 2) + content[12:])
    assert "Upgrade fst" in fst.error(3, tmp_path)


def test_hostile_heads_with_right_checksums(content, refusal):
    size, header, table, first_frame = read_head(content)
    frames = content[first_frame:]
    assert assemble(size, header, table, frames) == content
    for wrong in 0, size - 1, size + 16, 1 << 40, (1 << 64) - 1:
        assert refusal(assemble(wrong, header, table, frames)) == 3
    for wrong in 0, 100_000_000, (1 << 64) - 8:
        assert refusal(assemble(size, struct.pack("<Q", wrong) + header[8:], table, frames)) == 3

    rng = random.Random(3)
    for index in range(len(table)):
        groups, method = int(table[index]["groups"]), int(table[index]["method"])
        changes = [("method", other) for other in (0, 1, 2, 3, 4, 256 + method) if other != method]
        changes += [("groups", other) for other in (0, 1, 40, groups - 1, groups + 1, 65535)]
        for field, value in [*rng.sample(changes, 6), ("crc", 0)]:
            (hostile := table.copy())[field][index] = value
            length = GROUP * int(hostile["groups"].sum())
            refusal(assemble(size, header, hostile, frames[:length].ljust(length, b"\xff")))


def test_padding_in_the_head_must_be_zero(fst, tmp_path, refusal):
    empty = 0, file_bytes("{}"), np.empty(0, ENTRY), b""
    (tmp_path / "empty.fstpack").write_bytes(assemble(*empty))
    fst.report(tmp_path / "empty.fstpack")
    assert refusal(assemble(*empty, padding=b"\1")) == 3


def test_a_small_file_cannot_ask_for_much_work(refusal):
    size = 4096 * FRAME
    header = file_bytes(json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}))
    table = np.full(size // FRAME, np.array((0, 1, 2), ENTRY))
    assert refusal(assemble(size, header, table, bytes(GROUP * len(table))), "--stream") == 3


def test_frames_that_change_places_are_caught_by_the_tensors_checksums(content, refusal):
    size, header, table, first_frame = read_head(content)
    one, two = (first_frame + GROUP * int(table["groups"][:count].sum()) for count in (1, 2))
    frames = content[one:two] + content[first_frame:one] + content[two:]
    assert refusal(assemble(size, header, table[[1, 0, 2, 3, 4]], frames)) == 4
