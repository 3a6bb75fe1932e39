"""A model's weights where they lie, to be read a piece at a time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opwire._host.files import bad_file
from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.spec import Spec


class DataFile:
    """A file that must stay as it is, since a lost worker's weights are read from it again."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        try:
            self._version = _version(status := path.stat())
        except (OSError, ValueError):
            raise bad_file(f"cannot read the weights: {path} is missing.") from None
        if not path.is_file():
            raise bad_file(f"cannot read the weights: {path} is not a file.")
        self.size = status.st_size

    def read(self, spans: Sequence[tuple[int, int]]) -> HostArray:
        data, at = np.empty(sum(end - start for start, end in spans), "uint8"), 0
        try:
            with self.path.open("rb") as file:
                for start, end in spans:
                    file.seek(start)
                    at += file.readinto(data[at : at + end - start].data)
                if _version(os.fstat(file.fileno())) != self._version:
                    raise bad_file(f"{self.path} has changed since it was loaded. Load it again.")
        except OSError as error:
            raise bad_file(f"cannot read {self.path}: {str(error.strerror).lower()}.") from None
        return data


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose elements are the bytes in `spans`, raw or as protobuf's integers."""

    name: str
    spec: Spec
    source: DataFile | bytes
    spans: Sequence[tuple[int, int]]
    is_varints: bool = False

    @property
    def is_divisible(self) -> bool:
        """Whether `piece` can read it."""
        return len(self.spans) == 1 and not self.is_varints

    def check(self) -> None:
        """Raise unless its data is all there, as far as that shows without reading it."""
        size = self.source.size if isinstance(self.source, DataFile) else len(self.source)
        stored = sum(max(min(end, size) - start, 0) for start, end in self.spans)
        if stored < self.spec.count if self.is_varints else stored != self.spec.nbytes:  # type: ignore[operator]
            raise self._damaged()

    def _damaged(self) -> Exception:
        where = self.source.path if isinstance(self.source, DataFile) else "the model"
        return bad_file(
            f"cannot read {where}: it is damaged or cut short. The data of the weight "
            f"{self.name!r} does not fit {self.spec}."
        )

    def _bytes(self, spans: Sequence[tuple[int, int]]) -> HostArray:
        if isinstance(self.source, DataFile):
            return self.source.read(spans)
        return np.frombuffer(b"".join(self.source[start:end] for start, end in spans), "uint8")

    def _typed(self, data: HostArray) -> HostArray:
        return data != 0 if self.spec.dtype == "bool" else data.view(dtypes.NUMPY[self.spec.dtype])

    def read(self) -> HostArray:
        data = self._bytes(self.spans)
        if self.is_varints:
            data = _varints(data).astype(f"<u{dtypes.NUMPY[self.spec.dtype].itemsize}")
        if data.nbytes != self.spec.nbytes:
            raise self._damaged()
        return self._typed(data).reshape(self.spec.sizes)

    def piece(self, start: int, stop: int) -> HostArray:
        """Some of its elements, in row-major order."""
        [(first, _)], size = self.spans, dtypes.NUMPY[self.spec.dtype].itemsize
        return self._typed(self._bytes([(first + start * size, first + stop * size)]))


def _varints(data: HostArray) -> HostArray:
    ends = np.flatnonzero(data < 128)
    lengths, values = np.diff(ends, prepend=-1), np.zeros(len(ends), "uint64")
    for back in range(min(int(lengths.max(initial=0)), 10)):
        has_more = lengths > back
        values[has_more] = values[has_more] << 7 | data[ends[has_more] - back] & 127
    return values
