"""The processors that code is generated for, and the register tile that suits each."""

import functools
from typing import NamedTuple

from llvmlite import binding as llvm


@functools.cache
def _enabled(features: str) -> frozenset[str]:
    return frozenset(each[1:] for each in features.split(",") if each.startswith("+"))


class Target(NamedTuple):
    """A processor, as LLVM names it."""

    triple: str
    name: str
    features: str

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return feature in _enabled(self.features)

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def tile_vectors(self) -> int:
        """The vectors in a row of a tile. Its sums take three quarters of the registers."""
        return self.registers // 8

    @property
    def multiplies_bytes(self) -> bool:
        """Whether it has VNNI for its widest vectors."""
        return self.has("avx512vnni" if self.vector_bytes == 64 else "avxvnni")

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
