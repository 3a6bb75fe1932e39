"""The worker's cache of graphs and their plans. A repeated graph is decoded and planned once."""

import weakref
from typing import Any

from opwire_kernels.interrupts import checkpoint
from opwire_kernels.lru import Lru
from opwire_kernels.plan import Plan, weight_of
from opwire_kernels.planner import Program
from opwire_ops.errors import InvalidArgument
from opwire_ops.graph import Graph
from opwire_protos.errors import parse
from opwire_protos.graphs import decode_graph
from opwire_protos.sessions import MAX_GRAPH_NAMES
from opwire_protos.v1 import graph_pb2

# Weights are in nodes, as `weight_of` counts them.
_CAPACITY, _ENTRY_WEIGHT = 80_000, 8
_KEY_BYTES_PER_NODE = 512
_MAX_NAME_BYTES = 32

# Graphs and plans share one bound. Plans are entries of their own, so that a graph that meets
# ever new sizes loses its oldest plans and not all of them. The newest graph and plan always stay.
_cache: Lru[Any] = Lru(_CAPACITY, lambda entry: entry.weight + _ENTRY_WEIGHT, fewest=2)
_plans: weakref.WeakSet[Plan] = weakref.WeakSet()


class _CachedProgram(Program):
    """A program that keeps its plans in the cache."""

    def __init__(self, graph: Graph) -> None:
        self.weight = 0
        super().__init__(graph)
        self.weight += len(self.graph.inputs) + sum(map(weight_of, self.nodes))

    def _subprogram(self, graph: Graph) -> Program:
        inner = _CachedProgram(graph)
        self.weight += inner.weight
        return inner

    def keep(self, plan: Plan) -> None:
        def counted() -> Plan:
            _plans.add(plan)
            return plan

        _cache.get(plan.serial, counted)


class LoadedGraph(_CachedProgram):
    """A graph that has been decoded, validated and pruned."""

    def __init__(self, serialized: bytes) -> None:
        super().__init__(decode_graph(parse(graph_pb2.Graph, serialized), checkpoint))
        self.serialized = serialized


def load_graph(serialized: bytes) -> LoadedGraph:
    key_weight = len(serialized) // _KEY_BYTES_PER_NODE
    graph: LoadedGraph = _cache.get(serialized, lambda: LoadedGraph(serialized), key_weight)
    return graph


class GraphNames:
    """The names that one session has given to graphs. A name does not keep its graph cached."""

    def __init__(self) -> None:
        self._graphs = weakref.WeakValueDictionary[bytes, LoadedGraph]()

    def load(self, serialized: bytes, name: bytes) -> LoadedGraph:
        if len(name) > _MAX_NAME_BYTES:
            raise InvalidArgument(
                f"a graph's name has at most {_MAX_NAME_BYTES} bytes.", "BAD_GRAPH"
            )
        if serialized or not name:
            graph = load_graph(serialized)
            if name:
                if len(self._graphs) >= MAX_GRAPH_NAMES:
                    self._graphs.clear()
                self._graphs[name] = graph
            return graph
        if not (known := self._graphs.get(name)):
            raise InvalidArgument("the worker has no graph of that name. Send it.", "UNKNOWN_GRAPH")
        return load_graph(known.serialized)


def plan_count() -> int:
    return len(_plans)
