"""The hand-written CUDA routines. Importing this module registers every one."""

import math
from collections.abc import Sequence

import numpy as np

from opwire_kernels.cuda import ctc, fusion
from opwire_kernels.cuda.launcher import WARP, Launcher, instantiate
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import contiguous, copy, copy_together
from opwire_kernels.ops.indexing import gather, scatter, strides_of
from opwire_kernels.ops.masks import compress, fill_prefixes, mark_classes
from opwire_kernels.ops.pooling import scatter_last
from opwire_kernels.ops.search import search_rows
from opwire_kernels.ops.sorting import best_first
from opwire_kernels.ops.unique import find_distinct, find_runs, stable_order, take_rows

__all__ = ["ctc", "fusion"]

_TILE = 1024  # Elements that one warp scans, as in prelude.cuh.
_SORTED_COLUMNS = 8  # CuPy's lexsort runs a whole sort for each column.


def _row_packs(out: Array) -> tuple[str, int]:
    """The widest pack type whose elements never straddle rows of `out`, and the count per row."""
    width = math.gcd(out.shape[1], 16 // out.itemsize)
    return f"Pack<{dtype_of(out)}, {width}>", out.shape[1] // width


@fill_prefixes.tuned("cuda")
def _(device: Launcher, out: Array, lengths: Array, one: np.generic) -> None:
    pack, per_row = _row_packs(out)
    source = instantiate(
        "sequence_mask.cu", Cells=pack, Bits=dtype_of(out), Length=dtype_of(lengths)
    )
    packs = len(out) * per_row
    device.launch(source, "fill_prefixes", packs, out, lengths, one, packs, per_row)


@mark_classes.tuned("cuda")
def _(device: Launcher, classes: Array, width: int) -> tuple[Array, int | None]:
    out, flag = device.zeros((len(classes), width), "float32"), device.new_flag()
    source = instantiate("one_hot.cu", Index=dtype_of(classes))
    device.launch(source, "mark_classes", len(out), out, classes, len(out), width, flag)
    return out, device.read_flag(flag)


def _scan_tiles(device: Launcher, source: str, count: int, *operands: object) -> tuple[Array, int]:
    """How many elements are chosen up to the end of each tile, and in all."""
    counts = device.empty([-(-count // _TILE)], "int64")
    device.launch(source, "count_tiles", len(counts) * WARP, counts, count, *operands)
    ends = device.xp.cumsum(counts)
    return ends, int(device.download(ends[-1:])[0])


@compress.tuned("cuda")
def _(device: Launcher, values: Array, mask: Array) -> Array:
    source = instantiate("compress.cu", Bits=dtype_of(values))
    ends, total = _scan_tiles(device, source, len(mask), mask)
    out = device.empty([total], dtype_of(values))
    device.launch(source, "compress", len(ends) * WARP, out, ends, len(mask), mask, values)
    return out


@search_rows.tuned("cuda")
def _(device: Launcher, out: Array, sequences: Array, values: Array, right: bool) -> None:
    source = instantiate("search.cu", Value=dtype_of(values), Index=dtype_of(out))
    sizes = (out.size, sequences.shape[1], values.shape[1])
    device.launch(source, "search_rows", out.size, out, sequences, values, *sizes, right)


@scatter_last.tuned("cuda")
def _(device: Launcher, values: Array, indices: Array, out: Array) -> int | None:
    out.fill(0)
    # Each cell first learns its last writer, since racing stores would leave any of them.
    position = "int32" if values.shape[1] < 2**31 else "int64"
    winners, flag = device.zeros(out.shape, position), device.new_flag()
    source = instantiate(
        "unpool.cu", Bits=dtype_of(out), Index=dtype_of(indices), Position=position
    )
    sizes = (values.size, values.shape[1], out.shape[1])
    device.launch(source, "elect_winners", values.size, winners, indices, *sizes, flag)
    device.launch(source, "store_winners", values.size, winners, indices, *sizes, out, values)
    return device.read_flag(flag)


def _walk(shape: Sequence[int], size: int, indices: Array, operand: Array) -> tuple[object, ...]:
    """indexing.cu's WALK."""
    arrays = (indices, *strides_of(indices), operand, *strides_of(operand))
    return (math.prod(shape), *shape[1:], size, *arrays)


@gather.tuned("cuda")
def _(device: Launcher, out: Array, source: Array, indices: Array) -> None:
    walk = _walk(out.shape, source.shape[1], indices, source)
    device.launch(instantiate("indexing.cu", Element=dtype_of(out)), "gather", out.size, *walk, out)


@scatter.tuned("cuda")
def _(device: Launcher, out: Array, indices: Array, values: Array, adds: bool) -> None:
    source, (outer, size, inner) = instantiate("indexing.cu", Element=dtype_of(out)), out.shape
    shape = (outer, indices.shape[1], inner)
    walk, threads = _walk(shape, size, indices, values), math.prod(shape)
    if adds:
        device.launch(source, "scatter_add", threads, *walk, out)
        return
    writers = device.zeros(out.shape, "int64")
    device.launch(source, "elect_writers", threads, *walk, writers)
    device.launch(source, "scatter", threads, *walk, writers, out)


def _grouping(items: Array, inverse: Array | None = None) -> str:
    index = "int64" if inverse is None else dtype_of(inverse)
    return instantiate("unique.cu", Bits=dtype_of(items), Index=index)


@stable_order.tuned("cuda")
def _(device: Launcher, items: Array, infinity: int) -> Array:
    keys = items
    if infinity:
        keys = device.empty(items.shape, dtype_of(items))
        device.launch(_grouping(items), "order_keys", items.size, keys, items, items.size, infinity)
    if items.shape[1] == 1:
        return device.xp.argsort(keys.reshape(-1), kind="stable")
    while keys.shape[1] > _SORTED_COLUMNS:
        keys = _ranked_groups(device, keys)
    return device.xp.lexsort(contiguous(device, keys.T[::-1]))


copy_together.tuned("cuda")(copy_together.plain)
find_distinct.tuned("cuda")(find_distinct.plain)
best_first.tuned("cuda")(best_first.plain)  # CuPy sorts all the rows at once.


def _ranked_groups(device: Launcher, keys: Array) -> Array:
    """Narrower rows in the same order: each group of columns becomes its rank among all groups."""
    count, width = keys.shape
    padded = device.zeros((count, -(-width // _SORTED_COLUMNS) * _SORTED_COLUMNS), dtype_of(keys))
    copy(device, padded[:, :width], keys)
    groups = padded.reshape(-1, _SORTED_COLUMNS)
    order, ranks = stable_order(device, groups, 0), device.empty([len(groups)], "int64")
    find_runs(device, take_rows(device, groups, order), 0, ranks, order)
    return ranks.reshape(count, -1)


@take_rows.tuned("cuda")
def _(device: Launcher, items: Array, rows: Array) -> Array:
    out = device.empty((len(rows), items.shape[1]), dtype_of(items))
    device.launch(_grouping(items), "take_rows", out.size, out, items, rows, out.size, out.shape[1])
    return out


@find_runs.tuned("cuda")
def _(
    device: Launcher, items: Array, infinity: int, inverse: Array | None, order: Array | None
) -> Array:
    source, (count, width) = _grouping(items, inverse), items.shape
    ends, total = _scan_tiles(device, source, count, items, width, infinity)
    starts = device.empty([total + 1], "int64")
    operands = (count, items, width, infinity, inverse, order)
    device.launch(source, "number_runs", len(ends) * WARP, starts, ends, *operands)
    return starts
