"""ONNX files: stripping the weights for the server, and writing a copy with shapes added."""

import filecmp
import math
import mmap
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from google.protobuf.message import EncodeError

from opwire._host.files import (
    bad_file,
    holds_data,
    is_lfs_pointer,
    mapped,
    replacing,
    would_destroy,
)
from opwire._host.weights import DataFile, StoredTensor
from opwire_ops import dtypes
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.onnx_dtypes import DTYPES
from opwire_ops.spec import MAX_FLOAT_VALUES, MAX_VALUES, Spec
from opwire_protos.fields import Buffer, Malformed, fields, header, number_field, read_varint

# The field numbers of onnx.proto. For each message, the fields through which a tensor can be
# reached, and those that the server has no use for.
_PARTS: dict[str, dict[int, str | None]] = {
    "model": {7: "graph", 25: "function", 20: "training", 6: None, 14: None},
    "training": {1: "graph", 2: "graph"},
    "graph": {1: "node", 5: "tensor", 15: "sparse", 10: None, 16: None},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute", 6: None, 9: None},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_IR_VERSION, _GRAPH, _OUTPUT, _VALUE_INFO = 1, 7, 12, 13
_ATTRIBUTE_NAME, _TENSOR, _FLOATS, _ATTRIBUTE_TYPE = 1, 5, 7, 20
_FLOAT, _IS_TENSOR = 1, 4  # A dtype, and an attribute type.
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_DOC_STRING = 12
_FIXED_FIELDS, _VARINT_FIELDS = (4, _RAW_DATA, 10), (5, 7, 11)  # Those that can hold elements.
# The element sizes of the dtypes whose contents can decide a shape.
_INTEGER_BYTES = {2: 1, 3: 1, 5: 2, 6: 4, 7: 8, 9: 1}
_FLOAT_BYTES = {1: 4, 10: 2, 11: 8}

_SMALL_NODE_BYTES = 512  # It is quicker to send such a node than to look inside.
_LONG_LIST_BYTES = 1024
_MAX_DEPTH = 100  # protobuf's own limit
_COPY_BYTES = 16 << 20

Spans = list[tuple[int, int]]


class OnnxFile:
    def __init__(self, data: Buffer, path: Path | None) -> None:
        self._data, self._path = data, path
        self._locations: dict[str, None] = {}
        self._missing: dict[str, None] = {}
        self._weights: dict[str, StoredTensor] | None = None
        self._files: dict[Path, DataFile] = {}

    def without_weights(self) -> bytes:
        """The model with only its small tensors' data, which is read in if it is external."""
        try:
            if not any(number == _GRAPH for number, *_ in fields(self._data, 0, len(self._data))):
                raise Malformed
            return self._strip("model", 0, len(self._data), 0)
        except (Malformed, IndexError):
            is_pointer = is_lfs_pointer(self._data[:64])
            problem = (
                "a Git LFS pointer" if is_pointer else "damaged, cut short, or not an ONNX model"
            )
            raise bad_file(f"cannot read {self._path or 'the model'}: it is {problem}.") from None

    def with_weights_keyed(self) -> tuple[bytes, dict[str, StoredTensor]]:
        """`without_weights`, with a key in place of each tensor's data, and the tensors by key."""
        self._weights = weights = dict[str, StoredTensor]()
        return self.without_weights(), weights

    def _keyed(
        self,
        name: str,
        dims: Sequence[int],
        code: int,
        source: Path | None,
        spans: Spans,
        is_varints: bool = False,
    ) -> bytes:
        """The field that names a weight, if weights are being collected. `source` has its data."""
        if self._weights is None or DTYPES.get(code) not in dtypes.ANY:
            return b""
        if source and source not in self._files:
            self._files[source] = DataFile(source)
        data: Any = self._files[source] if source else self._data
        key = f"opwire:{len(self._weights)}"
        self._weights[key] = StoredTensor(
            name, Spec.of(dims, DTYPES[code]), data, spans, is_varints
        )
        return header(_DOC_STRING, len(key)) + key.encode()

    def remarks(self) -> list[str]:
        return [
            f"the external data {quote(location)} cannot be read, so its small tensors are unknown."
            for location in self._missing
        ]

    def _strip(self, kind: str, at: int, stop: int, depth: int) -> bytes:
        if kind == "tensor":
            return self._strip_tensor(at, stop)
        is_long_attribute = kind == "attribute" and stop - at > _LONG_LIST_BYTES
        if is_long_attribute and (short := self._strip_floats(at, stop)):
            return short
        if depth > _MAX_DEPTH:
            raise InvalidArgument("the model's subgraphs nest too deeply.", "LIMIT_EXCEEDED")
        data, parts, pieces = self._data, _PARTS[kind], []
        for number, start, value, end in fields(data, at, stop):
            if number not in parts:
                continue
            part = parts[number]
            is_small = part == "node" and end - value < _SMALL_NODE_BYTES
            if is_small and data.find(b"location", value, end) < 0:
                continue
            pieces.append(data[at:start])
            if part == "training":
                self._find_external_data(part, value, end, depth + 1)
            elif part:
                inner = self._strip(part, value, end, depth + 1)
                pieces += (header(number, len(inner)), inner)
            at = end
        return b"".join([*pieces, data[at:stop]])

    def _find_external_data(self, kind: str, at: int, stop: int, depth: int) -> None:
        """Note the files that a part needs. It is not sent, so a missing one costs no shape."""
        missing, weights, self._weights = dict(self._missing), self._weights, None
        self._strip(kind, at, stop, depth)
        self._missing, self._weights = missing, weights

    def _strip_floats(self, at: int, stop: int) -> bytes | None:
        """An attribute without its list of floats, which are weights. None if it has no floats."""
        data, kept, count, spans = self._data, {}, 0, Spans()
        for number, start, value, end in fields(data, at, stop):
            if number == _FLOATS:
                count += (end - value) // 4
                spans.append((value, end))
            else:
                kept[number] = data[start:end]
        if not count:
            return None
        if not kept.get(_ATTRIBUTE_NAME, b"").endswith(b"value_floats"):
            return b"".join(kept.values()) if self._weights is None else data[at:stop]
        tensor = number_field(_DIMS, count) + number_field(_DATA_TYPE, _FLOAT)
        tensor += self._keyed("value_floats", [count], _FLOAT, self._path, spans)
        name = header(_ATTRIBUTE_NAME, 5) + b"value"
        kind = number_field(_ATTRIBUTE_TYPE, _IS_TENSOR)
        return name + header(_TENSOR, len(tensor)) + tensor + kind

    def _strip_tensor(self, at: int, stop: int) -> bytes:
        data, kept, dims, dtype, is_external = self._data, [], [], 0, False
        where: dict[bytes, bytes] = {}
        name, spans, is_varints = "", Spans(), False
        for number, start, value, end in fields(data, at, stop):
            if number in (_DIMS, _DATA_TYPE, _NAME):
                kept.append(data[start:end])
            if number == _DIMS:
                while value < end:  # They may be packed.
                    dim, value = read_varint(data, value)
                    dims.append(dim)
            elif number == _DATA_TYPE:
                dtype = read_varint(data, value)[0]
            elif number == _NAME:
                name = data[value:end].decode(errors="replace")
            elif number in _FIXED_FIELDS or number in _VARINT_FIELDS:
                spans.append((value, end))
                is_varints = number in _VARINT_FIELDS
            elif number == _DATA_LOCATION:
                is_external = read_varint(data, value)[0] == 1
            elif number == _EXTERNAL_DATA:
                entry = {n: data[v:e] for n, _, v, e in fields(data, value, end)}
                where[entry.get(1, b"")] = entry.get(2, b"")
        count = math.prod(dims[: MAX_VALUES + 1])
        is_read = count <= (MAX_VALUES if dtype in _INTEGER_BYTES else MAX_FLOAT_VALUES)
        size = (_INTEGER_BYTES.get(dtype) or _FLOAT_BYTES.get(dtype, 0)) if is_read else 0
        if not is_external:
            if size:
                return data[at:stop]
            return b"".join(kept) + self._keyed(name, dims, dtype, self._path, spans, is_varints)
        location = os.fsdecode(where.get(b"location", b""))
        self._locations[location] = None
        offset = where.get(b"offset", b"0")
        if size and count and (raw := self._read_external(location, offset, size * count)):
            kept += (header(_RAW_DATA, len(raw)), raw)
        elif self._weights is not None and count:
            if not self._path:
                raise bad_file(f"the model has weights in {quote(location)}. Load it by its path.")
            length = count * (dtypes.bits_of(DTYPES.get(dtype, dtypes.UNKNOWN)) or 0) // 8
            if not (
                offset.isdigit()
                and len(offset) < 20
                and where.get(b"length") in (None, b"%d" % length)
            ):
                raise Malformed
            span = (int(offset), int(offset) + length)
            kept.append(
                self._keyed(name, dims, dtype, self._external_path(self._path, location), [span])
            )
        return b"".join(kept)

    def _external_path(self, model: Path, location: str) -> Path:
        relative, path = PurePath(location), model.parent / location
        is_plain = not (relative.anchor or ".." in relative.parts or "\0" in location)
        # In Hugging Face's cache, a model and its data are both links into one other folder.
        folders = (os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model)))
        if not (
            is_plain
            and relative.parts
            and any(map(Path(os.path.realpath(path)).is_relative_to, folders))
        ):
            raise bad_file(f"the external data {quote(location)} is not in the model's folder.")
        return path

    def _read_external(self, location: str, offset: bytes, count: int) -> bytes:
        if self._path and (path := self._external_path(self._path, location)):
            with suppress(OSError, ValueError, OverflowError):
                if path.is_file():
                    with path.open("rb") as file:
                        file.seek(int(offset))
                        if len(raw := file.read(count)) == count:
                            return raw
        self._missing[location] = None
        return b""

    def check_out(self, out: Path) -> None:
        """Raise unless `write` can go to `out` and lose nothing. Call `without_weights` first."""
        self._missing_copies(out)
        if holds_data(out) and not self._is_at(out):
            with mapped(out) as existing:
                if not _is_annotated_copy(existing):
                    raise would_destroy(out, "a file that is not an annotated copy from opwire")

    def _is_at(self, out: Path) -> bool:
        """Whether `out` is the model's own file."""
        if self._path:
            return os.path.realpath(self._path) == os.path.realpath(out)
        return (
            out.is_file()
            and out.stat().st_size == len(self._data)
            and out.read_bytes() == self._data
        )

    def write(self, out: Path, annotations: bytes) -> None:
        """Copy the model, byte for byte but for the fields of the graph that `annotations` has.

        This closes the model's file.
        """
        self.check_out(out)
        data = self._data
        annotated = (number for number, *_ in fields(annotations, 0, len(annotations)))
        replaced = {_OUTPUT, _VALUE_INFO, *annotated}
        before: list[tuple[int, int]] = []
        graph: list[tuple[int, int]] = []
        rest: list[tuple[int, int]] = []
        others, version = before, number_field(_IR_VERSION, 0)
        for number, start, value, end in fields(data, 0, len(data)):
            if number == _GRAPH:
                graph += [(s, e) for n, s, _, e in fields(data, value, end) if n not in replaced]
                others = rest
            else:
                others.append((start, end))
                version = data[start:end] if number == _IR_VERSION else version
        length = sum(end - start for start, end in graph) + len(annotations)
        mark = b"" if self._is_at(out) or _is_annotated_copy(data) else version
        parts = ((before, header(_GRAPH, length)), (graph, annotations), (rest, mark))
        with replacing(out) as partial, partial.open("wb") as file:
            for source, target in self._missing_copies(out):
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as copy:
                    shutil.copyfile(source, copy)
            for spans, after in parts:
                for start, end in spans:
                    for at in range(start, end, _COPY_BYTES):
                        file.write(data[at : min(end, at + _COPY_BYTES)])
                file.write(after)
            if isinstance(data, mmap.mmap):
                data.close()  # Windows cannot replace a mapped file.

    def _missing_copies(self, out: Path) -> list[tuple[Path, Path]]:
        """The external data files to copy to `out`'s folder, where the new model looks for them."""
        if self._locations and out.resolve().parent != out.parent.resolve():
            raise bad_file(f"cannot write {out}: it links to another folder than its weights'.")
        copies = []
        for location in self._locations:
            source = self._external_path(self._path or out, location)
            target = self._external_path(out, location)
            if os.path.realpath(out) in map(os.path.realpath, (source, target)):
                raise bad_file(f"cannot write {out}: the model keeps its weights there.")
            if self._path and os.path.realpath(source) == os.path.realpath(target):
                continue
            if not source.is_file():
                raise bad_file(f"cannot write {out}: its weights, {source}, are missing.")
            if not target.exists():
                copies.append((source, target))
            elif not filecmp.cmp(source, target, shallow=False):
                raise bad_file(f"cannot write {out}: its weights would overwrite {target}.")
        return copies


def _is_annotated_copy(data: Buffer) -> bool:
    """Whether a model ends by repeating its `ir_version`, as the copies from `write` do.

    Every parser accepts the repeat, and none keeps it. So a model that another tool has saved again
    is no longer such a copy.
    """
    try:
        numbers = [number for number, *_ in fields(data, 0, len(data))]
    except Malformed:
        return False
    return _GRAPH in numbers and numbers[-1] == _IR_VERSION


@contextmanager
def opened(model: Any, out: object = None) -> Iterator[OnnxFile]:
    """Open a path, bytes or a ModelProto. A bad `out` is refused before any work is done."""
    if out is not None:
        if not isinstance(out, str | os.PathLike):
            raise InvalidArgument(f"out must be a path, not {quote(out)}.")
        folder, name = os.path.split(os.fsdecode(out))
        is_free = os.path.isfile(out) or not os.path.exists(out)
        if not (name and "\0" not in name and is_free and os.path.isdir(folder or ".")):
            raise bad_file(
                f"cannot write {quote(str(out))}: it must be a file in a folder that exists."
            )
    if hasattr(model, "SerializeToString") and hasattr(model, "graph"):
        try:
            model = model.SerializeToString()
        except EncodeError:
            raise InvalidArgument(
                "protobuf cannot serialize this ModelProto, as happens above 2 GiB. Pass the path "
                "of its file, whose weights are then not loaded.",
                "LIMIT_EXCEEDED",
            ) from None
    if isinstance(model, bytes | bytearray | memoryview):
        yield OnnxFile(bytes(model), None)
        return
    if not isinstance(model, str | os.PathLike):
        raise InvalidArgument(
            f"the model must be a path, bytes or a ModelProto, not {quote(model)}."
        )
    with mapped(path := Path(model)) as data:
        yield OnnxFile(data, path)
