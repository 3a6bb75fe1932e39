"""Lists of nodes that read outer values freely, and the closed Graphs that are made of them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opwire_ops.building.binding import map_sizes
from opwire_ops.declaration.attributes import symbols_in
from opwire_ops.graph import Graph, Node, Size
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, substitute, symbol


@dataclass
class Block:
    """The nodes of one graph. Names are unique over all the blocks of a model.

    Attributes:
        sizes: The symbols that stand for dims of this block's values.
        outer_names, outer_symbols: What it reads from other blocks, once it is closed.
    """

    parameters: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    sizes: dict[str, Size] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    outer_names: Sequence[str] = ()
    outer_symbols: Sequence[str] = ()
    used: frozenset[str] = frozenset()

    def close(self, outputs: Sequence[str]) -> None:
        """Drop the nodes that `outputs` do not need, and find what the rest read from outside."""
        needed, symbols, kept = dict.fromkeys(outputs), dict[str, None](), []
        for node in reversed(self.nodes):
            if any(name in needed for name in node.outputs):
                kept.append(node)
                symbols.update(own := dict.fromkeys(symbols_in(node.attrs)))
                needed.update(dict.fromkeys(filter(None, node.inputs)))
                needed.update((self.sizes[s].value, None) for s in own if s in self.sizes)
        self.nodes, self.outputs, self.used = kept[::-1], outputs, frozenset(needed)
        defined = {*self.parameters, *(name for node in kept for name in node.outputs)}
        self.outer_names = [name for name in reversed(needed) if name not in defined]
        self.outer_symbols = [name for name in symbols if name not in self.sizes]
        self.sizes = {name: at for name, at in self.sizes.items() if name in symbols}

    def graph(
        self, inputs: Sequence[str], symbols: Sequence[str], specs: Mapping[str, Spec]
    ) -> Graph:
        """The closed block, with `symbols` as its numbers. Equal blocks give equal graphs."""
        made = (name for node in self.nodes for name in node.outputs)
        names = {"": ""} | {name: f"%{n}" for n, name in enumerate((*inputs, *made))}
        new: dict[str, Dim] = {old: symbol(f"n{n}") for n, old in enumerate(symbols)}
        new |= {old: symbol(f"s{n}") for n, old in enumerate(self.sizes)}
        renamed = functools.cache(lambda size: substitute(size, new))
        nodes = [
            Node(
                node.op,
                [names[name] for name in node.inputs],
                map_sizes(node.attrs, renamed),
                [names[name] for name in node.outputs],
                node.name,
            )
            for node in self.nodes
        ]
        return Graph(
            {names[name]: Spec.unranked(specs[name].dtype) for name in inputs},
            nodes,
            [names[name] for name in self.outputs],
            {str(new[old]): Size(names[at.value], at.axis) for old, at in self.sizes.items()},
        )
