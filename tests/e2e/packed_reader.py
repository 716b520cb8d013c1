"""A reader of packed files in NumPy, written from docs/packed-format.md alone."""

import struct
import zlib

import numpy as np

FRAME, GROUP, LANES, LONGEST = 131072, 16, 256, 12
ENTRY = np.dtype([("crc", "<u4"), ("groups", "<u2"), ("method", "<u2")])
# For each method: the bytes of a value, and the symbol's bits.
METHODS = {1: (2, [*range(3, 7), *range(11, 15)]), 2: (2, list(range(7, 15))), 3: (4, list(range(23, 31)))}


def padded(size):
    return -(-size // GROUP) * GROUP


def read_head(content):
    """The data's size, the safetensors header with its length, the table, and the first frame's offset."""
    signature, version, crc, data_bytes, json_bytes = struct.unpack_from("<8sIIQQ", content)
    assert (signature, version) == (b"FSTPACK\n", 1)
    table = np.frombuffer(content, ENTRY, -(-data_bytes // FRAME), 32 + json_bytes)
    table_end = 32 + json_bytes + table.nbytes
    assert zlib.crc32(content[16 : padded(table_end)]) == crc and not any(
        content[table_end : padded(table_end)]
    )
    return data_bytes, content[24 : 32 + json_bytes], table, padded(table_end)


def unpack(content):
    """The bytes of the safetensors file that a packed file holds."""
    data_bytes, header, table, at = read_head(content)
    data = bytearray()
    for crc, groups, method in table.tolist():
        size = min(FRAME, padded(data_bytes) - len(data))
        frame, at = content[at : at + GROUP * groups], at + GROUP * groups
        assert len(frame) < size if method else len(frame) == size
        data += (frame := unpack_frame(frame, method, size) if method else frame)
        assert zlib.crc32(frame) == crc
    assert at == len(content) and not any(data[data_bytes:])
    return header + data[:data_bytes]


def unpack_frame(frame, method, size):
    width, symbol_bits = METHODS[method]
    count = size // width
    lengths = np.array([half for byte in frame[:128] for half in (byte & 15, byte >> 4)])
    lanes_start = 640 + count * (width - 1)
    ends = np.frombuffer(frame, "<u2", LANES, 128).astype(int)
    assert len(frame) == padded(lanes_start + ends[-1]) and not any(frame[lanes_start + ends[-1] :])
    symbols = read_lanes(frame[lanes_start:], ends, lengths, size // GROUP, GROUP // width)

    rests = np.frombuffer(frame[640:lanes_start], np.uint8).reshape(count, -1)
    bits = np.empty((count, 8 * width), np.uint8)
    bits[:, symbol_bits] = np.unpackbits(symbols.reshape(count, 1), axis=1, bitorder="little")
    bits[:, np.setdiff1d(range(8 * width), symbol_bits)] = np.unpackbits(rests, axis=1, bitorder="little")
    return np.packbits(bits, bitorder="little").tobytes()


def read_lanes(lanes, ends, lengths, groups, values_a_group):
    # In their sorted order, the codes divide up all patterns of 12 bits from the lowest to the highest.
    coded = sorted(np.flatnonzero(lengths), key=lambda symbol: lengths[symbol])
    symbol_at = np.repeat(coded, 1 << (LONGEST - lengths[coded]))
    assert len(symbol_at) == 1 << LONGEST

    stream = np.frombuffer(lanes + bytes(3), np.uint8).astype(int)
    bit = 8 * np.concatenate([[0], ends[:-1]])
    symbols = np.empty((groups, values_a_group), np.uint8)
    for first in range(0, groups, LANES):
        at = bit[: groups - first]
        for value in range(values_a_group):
            window = stream[at // 8] << 16 | stream[at // 8 + 1] << 8 | stream[at // 8 + 2]
            symbols[first : first + LANES, value] = found = symbol_at[window >> (12 - at % 8) & 0xFFF]
            at += lengths[found]
    assert np.array_equal(-(-bit // 8), ends) and not (stream[bit // 8] & 0xFF >> bit % 8)[bit % 8 > 0].any()
    return symbols
