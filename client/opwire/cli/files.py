"""Tensor files: .npy, .npz and .safetensors, through their own libraries and never with pickle.

Each file that `write` makes has a mark, by which a later run knows that it may replace it. A file
that another program has saved again, or added arrays to, no longer has a valid one.
"""

import importlib
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from opwire._host.files import bad_file, holds_data, is_lfs_pointer, replacing, would_destroy
from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument, quote

SUFFIXES = (".npy", ".npz", ".safetensors")

# An archive's mark describes its arrays, in safetensors' metadata or in the zip file's comment.
_MARK = "opwire.outputs"
# An .npy file has no room for a remark. Its mark is more padding than NumPy puts in a header.
_NPY_PADDING = b" " * 192

_SAFETENSORS_DTYPES = re.compile(r"BOOL|BF16|C64|F(16|32|64)|[IU](8|16|32|64)")
_CONVERT = "which no op takes. Convert it to a dtype such as float32."
_STRUCTURED = "a structured array, which no op takes. Save each field as its own array."
# For each library's error that does not mean damage: a pattern of its text, and the cause.
_CAUSES = {
    r"Object arrays|Python objects": (
        "it holds Python objects, which would need pickle. Save numbers."
    ),
    r"descriptor: '.f1'": f"it holds float8, {_CONVERT}",
    r"Header info length": f"it holds {_STRUCTURED}",
    r"unknown variant `(\w+)`": rf"it holds the dtype \1, {_CONVERT}",
    r"is encrypted": "it is encrypted. Save it with no password.",
    r"compression method": "Python lacks its compression method. Save it with NumPy.",
}


@dataclass(frozen=True)
class Source:
    """An .npy file's array, or the one called `key` in another kind of file."""

    path: Path
    key: str | None = None

    def is_in(self, path: Path) -> bool:
        return path.exists() and self.path.exists() and path.samefile(self.path)

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.path}:{self.key}"


def kind_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise bad_file(f"{path}: the name must end in {', '.join(SUFFIXES)}.")
    return path.suffix.lower()


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror.lower()}."
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, str(error)):
            return match.expand(cause)
    with path.open("rb") as file:
        if is_lfs_pointer(file.read(64)):
            return "it is a Git LFS pointer. Run `git lfs pull`."
    detail = str(error).partition("\n")[0][:200]
    return f"it is damaged, or not a {path.suffix} file ({detail}). Save it again."


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InvalidArgument, MemoryError):
        raise
    except FileNotFoundError:
        raise bad_file(f"cannot read {path}: no such file.") from None
    except Exception as error:  # Three parsers and zlib each have their own ways to fail.
        raise bad_file(f"cannot read {path}: {_cause(path, error)}") from None


@contextmanager
def _open_archive(path: Path) -> Iterator[Any]:
    with _reading(path), path.open("rb") as file:
        if kind_of(path) == ".npz":
            archive: Any = np.lib.npyio.NpzFile(file, allow_pickle=False)
        else:
            archive = safetensors.safe_open(path, "numpy")
        with archive:
            yield archive


def _get_tensor(archive: Any, source: Source) -> Any:
    code = archive.get_slice(source.key).get_dtype()
    if not _SAFETENSORS_DTYPES.fullmatch(code):
        kind = re.sub(r"^F(\d)(?!\d).*", r"float\1 (\g<0>)", code)
        raise bad_file(f"cannot read {source}: it holds {kind}, {_CONVERT}")
    if code == "BF16":
        importlib.import_module("ml_dtypes")  # safetensors asks NumPy for the type by name.
    return archive.get_tensor(source.key)


def keys_in(path: Path) -> list[str]:
    """The names of the arrays in an .npz or .safetensors file."""
    with _open_archive(path) as archive:
        return list(archive.keys())


def _unusable(array: Any) -> str | None:
    """What a file holds, if no op can take it."""
    if not isinstance(array, np.ndarray):
        return "something other than an array."
    if array.dtype.names is not None:
        return _STRUCTURED
    if array.dtype.type is not np.void:
        return None if array.dtype.name in dtypes.ANY else f"the dtype {array.dtype}, {_CONVERT}"
    # NumPy saves the types of ml_dtypes as bytes with no name.
    unnamed = f"{array.itemsize}-byte elements of a dtype that it does not name."
    advice = {
        1: " NumPy saves float8 and int4 so, and no op takes them.",
        2: " NumPy saves bfloat16 so. Keep bfloat16 in .safetensors files.",
    }
    return unnamed + advice.get(array.itemsize, "")


def read(source: Source) -> HostArray:
    array: HostArray
    if source.key is None:
        with _reading(source.path):
            # Mapping it checks the size against the header before anything is allocated.
            array = np.lib.format.open_memmap(source.path, "r")
    else:
        with _open_archive(source.path) as archive:
            is_npz = kind_of(source.path) == ".npz"
            array = archive[source.key] if is_npz else _get_tensor(archive, source)
    if contents := _unusable(array):
        raise bad_file(f"cannot read {source}: it holds {contents}")
    return array


def _metadata(keys: Collection[str]) -> dict[str, str]:
    return {_MARK: json.dumps(sorted(keys))}


def _zip_comment(keys: Collection[str]) -> bytes:
    return f"{_MARK}: {len(keys)}".encode()  # The names might not fit in its 64 KiB.


def _npy_header(array: HostArray) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        buffer, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    )
    magic, text = buffer.getvalue()[:8], buffer.getvalue()[10:-1] + _NPY_PADDING + b"\n"
    return magic + len(text).to_bytes(2, "little") + text


def _contents(path: Path) -> tuple[list[str | None], bool, bool]:
    """The keys of a file's arrays, whether `write` made it, and whether it has other metadata."""
    if kind_of(path) == ".npy":
        with _reading(path), path.open("rb") as file:
            array = np.lib.format.open_memmap(path, "r")
            header = _npy_header(array)
            # Repeated calls of np.save on one open file put more arrays after the first.
            has_more = path.stat().st_size > array.offset + array.nbytes
            return [None] * (1 + has_more), file.read(len(header)) == header and not has_more, False
    with _open_archive(path) as archive:
        keys = list(archive.keys())
        is_npz = kind_of(path) == ".npz"
        remarks = archive.zip.comment if is_npz else archive.metadata()
        is_output = remarks == (_zip_comment(keys) if is_npz else _metadata(keys))
        return keys, is_output, bool(remarks) and not is_output


def check_replaceable(path: Path, sources: Collection[Source]) -> None:
    """Raise unless `path` is new, an earlier output, or just one array that is among `sources`."""
    kind_of(path)
    if not holds_data(path):
        return
    try:
        keys, is_output, has_metadata = _contents(path)
    except InvalidArgument:
        raise would_destroy(path, "a file that `opwire run` did not write") from None
    if any(source.is_in(path) for source in sources):
        if len(keys) > 1:
            named = "" if None in keys else f" {quote(keys, 300)}"
            raise would_destroy(path, f"all the arrays{named} of that input")
        if has_metadata:
            raise would_destroy(path, "the metadata of that input")
    elif not is_output:
        raise would_destroy(path, "a file that `opwire run` did not write")


def check_dtypes(path: Path, output_dtypes: Collection[str]) -> None:
    if kind_of(path) != ".safetensors" and "bfloat16" in output_dtypes:
        raise bad_file(f"{path} cannot hold bfloat16. Write a .safetensors file.")
    if kind_of(path) == ".safetensors" and "complex128" in output_dtypes:
        raise bad_file(f"{path} cannot hold complex128. Write an .npy or .npz file.")


def write(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """Replace `path` whole, or leave it as it was. An .npy file takes one array."""
    try:
        with replacing(path) as partial:
            if kind_of(path) == ".npy":
                [array] = arrays.values()
                with partial.open("wb") as file:
                    file.write(_npy_header(array))
                    array.tofile(file)
            elif kind_of(path) == ".npz":
                # np.savez takes names as keywords, and a model may call an output "file".
                with zipfile.ZipFile(partial, "w") as archive:
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
                    archive.comment = _zip_comment(arrays)
            else:
                safetensors.numpy.save_file(dict(arrays), partial, _metadata(arrays))
    except safetensors.SafetensorError as error:
        raise bad_file(f"cannot write {path}: {error}.") from None
