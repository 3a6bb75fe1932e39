"""The files that `paddle.jit.save` writes: a program in JSON, and its weights beside it."""

import os
import struct
from pathlib import Path

from opwire._host.files import bad_file, is_lfs_pointer, mapped
from opwire._host.weights import DataFile, StoredTensor
from opwire_ops import dtypes
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.spec import MAX_RANK, Spec
from opwire_protos.fields import Malformed, fields, read_varint
from opwire_protos.tensors import MAX_MESSAGE_BYTES

_DTYPES = dict(enumerate(("bool", "int16", "int32", "int64", *dtypes.FLOAT[:1], *dtypes.WIDE)))
_DTYPES |= dict(enumerate(("uint8", "int8", "bfloat16", *dtypes.COMPLEX), 20))
# Two versions with the number of LoD levels between them, and the length of the description.
_HEADER = struct.Struct("<IQIi")
_DTYPE, _DIMS = 1, 2
_LEADING = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # Byte order marks and white space.
_HOW_TO_EXPORT = (
    "Export it again with Paddle 3: paddle.jit.save(layer, 'model', input_spec) writes model.json "
    "and model.pdiparams."
)


def is_paddle(model: object) -> bool:
    """Whether a path or bytes are meant as a Paddle program, whatever the file is called."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model[:64]).lstrip(_LEADING).startswith(b"{")
    if not isinstance(model, str | os.PathLike):
        return False
    if (path := Path(model)).suffix.lower() in (".json", ".pdmodel", ".pdiparams", ".pdparams"):
        return True
    with mapped(path) as data:
        return is_paddle(data[:64])


def read_program(model: object) -> bytes:
    """The bytes of a program, from a path or from bytes."""
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not isinstance(model, str | os.PathLike):
        raise InvalidArgument(f"the program must be a path or bytes, not {quote(model)}.")
    with mapped(path := Path(model)) as data:
        if is_paddle(data[:64]):
            if len(data) < MAX_MESSAGE_BYTES:
                return data[:]
            problem = f"a program can have at most {MAX_MESSAGE_BYTES:,} bytes."
        elif is_lfs_pointer(data[:64]):
            problem = "it is a Git LFS pointer."
        elif path.suffix.lower() == ".pdiparams":
            problem = "it holds only weights. Give the .json file beside it."
        elif path.suffix.lower() == ".pdparams":
            problem = f"it is a pickle of weights, with no program. {_HOW_TO_EXPORT}"
        elif path.suffix.lower() == ".pdmodel" or data[:1] == b"\n":
            problem = f"it is in the .pdmodel format of Paddle 2. {_HOW_TO_EXPORT}"
        else:
            problem = "it is damaged, or not a program that Paddle has saved."
    raise bad_file(f"cannot read {path}: {problem}")


def weights_in(path: Path) -> dict[str, StoredTensor]:
    """The records of a .pdiparams file, by their positions."""
    file, found, at = DataFile(path), dict[str, StoredTensor](), 0
    with mapped(path) as data:
        try:
            while at < len(data):
                *zeros, length = _HEADER.unpack_from(data, at)
                start = at + _HEADER.size + length
                if any(zeros) or not 0 < length <= 11 * (MAX_RANK + 1):
                    raise Malformed
                parts = [
                    (n, read_varint(data, v)[0])
                    for n, _, v, _ in fields(data, start - length, start)
                ]
                spec = Spec(
                    [n for field, n in parts if field == _DIMS], _DTYPES[dict(parts)[_DTYPE]]
                )
                at, key = start + spec.nbytes, str(len(found))
                found[key] = StoredTensor(f"number {key}", spec, file, [(start, at)])
                found[key].check()
        except (LookupError, Malformed, struct.error):
            is_pointer = is_lfs_pointer(data[:64])
            problem = (
                "a Git LFS pointer" if is_pointer else "damaged, cut short, or not a .pdiparams"
            )
            raise bad_file(f"cannot read {path}: it is {problem}.") from None
    return found
