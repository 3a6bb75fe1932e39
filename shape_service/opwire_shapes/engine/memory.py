"""The peak memory of a graph whose sizes have values."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from opwire_ops import dtypes
from opwire_ops.inference import Memory
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim
from opwire_ops.symbolic.facts import Facts


class NodeUse(NamedTuple):
    """The values that one node reads and makes."""

    node: str
    reads: Sequence[str]
    makes: Sequence[str]


def peak_memory(
    values: Mapping[str, Spec],
    uses: Iterable[NodeUse],
    outputs: Collection[str],
    weights: Collection[str],
    facts: Facts,
) -> Memory:
    """The peak bytes of live tensors, and none for `weights`.

    Inputs are live from the start, and outputs to the end.
    """

    def most(dim: Dim) -> float:
        return facts.interval(dim)[1]

    def bytes_of(spec: Spec) -> float:
        if spec.dims is None or (bits := dtypes.bits_of(spec.dtype)) is None:
            return math.inf
        sizes = [*map(most, spec.dims)]
        if 0 in sizes or math.inf in sizes:
            return 0 if 0 in sizes else math.inf
        return (math.prod(sizes) * bits + 7) // 8

    by_spec = {spec: bytes_of(spec) for spec in set(values.values())}
    sizes = {name: by_spec[spec] for name, spec in values.items() if name not in weights}
    is_exact = all(values[name].is_concrete for name in sizes)
    if math.inf in sizes.values():
        return Memory(None, "", 0, False)

    uses = list(uses)
    last = {name: n for n, use in enumerate(uses) for name in (*use.makes, *use.reads)}
    made = {name for use in uses for name in use.makes}
    live = sum(size for name, size in sizes.items() if name not in made)
    peak, peak_node = live, ""
    for n, use in enumerate(uses):
        live += sum(sizes.get(name, 0) for name in use.makes)
        if live > peak:
            peak, peak_node = live, use.node
        done = {name for name in (*use.makes, *use.reads) if last[name] == n}
        live -= sum(sizes.get(name, 0) for name in done if name not in outputs)
    if peak > dtypes.INT64_MAX:
        return Memory(None, "", 0, False)
    return Memory(int(peak), peak_node, 0, is_exact)
