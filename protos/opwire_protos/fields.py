"""Finds and frames the fields of a serialized message, without touching their contents.

protobuf itself would copy every chunk of a tensor, and load every weight of a model.
"""

import mmap
from collections.abc import Iterator
from typing import TypeAlias

Buffer: TypeAlias = bytes | mmap.mmap

_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Malformed(ValueError):
    pass


def read_varint(data: Buffer, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise Malformed


def fields(data: Buffer, at: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """For each field: its number, where it starts, where its value starts, and where it ends."""
    try:
        while at < stop:
            start, tag = at, data[at]
            tag, at = (tag, at + 1) if tag < 128 else read_varint(data, at)
            if (kind := tag & 7) == _LENGTH:
                length, at = (data[at], at + 1) if data[at] < 128 else read_varint(data, at)
                end = at + length
            else:
                end = read_varint(data, at)[1] if kind == _VARINT else at + _FIXED_BYTES[kind]
            if end > stop or tag < 8:
                raise Malformed
            yield tag >> 3, start, at, end
            at = end
    except LookupError:
        raise Malformed from None


def _varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value > 127:
            encoded.append(value & 127 | 128)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def header(number: int, length: int) -> bytes:
    """What goes before a message or bytes of that length."""
    return _varints(number << 3 | _LENGTH, length)


def number_field(number: int, value: int) -> bytes:
    return _varints(number << 3 | _VARINT, value)
