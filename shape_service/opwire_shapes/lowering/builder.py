"""Records a model's catalog ops: those on weights alone for its setup, the rest for each call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opwire_ops import dtypes
from opwire_ops.declaration.attributes import Attrs, symbols_in
from opwire_ops.declaration.checked_call import checked_call_of
from opwire_ops.declaration.constraint_set import ConstraintSet
from opwire_ops.declaration.op import Op
from opwire_ops.declaration.value import Builder, Value
from opwire_ops.dtypes import HostArray
from opwire_ops.graph import Node, Size
from opwire_ops.lowered_model import SEED, Executable
from opwire_ops.spec import Spec, spec_of
from opwire_ops.symbolic import Condition, Dim, Expr, dims, symbol
from opwire_shapes.lowering.blocks import Block

# A result that is much larger than the weights it comes from is computed at each call instead.
_MAX_GROWTH, _ALWAYS_SMALL = 64, 1 << 20
_SEED_STRIDE = 0x2545F4914F6CDD1D  # Any large odd number: the passes of a loop share no seed.


class Origin(NamedTuple):
    """The call of a catalog op that made a tensor."""

    op: str
    inputs: Sequence[Any]
    attrs: Attrs


class Tensor(Value):
    """A value of a model.

    Attributes:
        literal: In place of a name, a node with no inputs. Each reader gets a copy, which the
            fuser can take in, whichever graph and segment that reader is in.
        is_constant: It depends on no input of the model.
        elements: Its contents as far as they are known, if it is small.
        source: What the reader knows it as.
        unrounded: If it has half precision, the float32 that it was rounded from, if any.
    """

    __slots__ = ("elements", "is_constant", "literal", "name", "origin", "source", "unrounded")

    def __init__(self, builder: Builder, spec: Spec, name: str, is_constant: bool = False) -> None:
        super().__init__(builder, spec)
        self.name, self.is_constant = name, is_constant
        self.literal: Node | None = None
        self.elements: Sequence[Dim | float | None] | None = None
        self.source: Any = None
        self.origin: Origin | None = None
        self.unrounded: Tensor | None = None

    @property
    def fill_value(self) -> Any:
        """The value of all its elements, if it is a literal `full`. Else None."""
        return self.literal.attrs.get("fill_value") if self.literal else None

    def described(self, spec: Spec) -> Tensor:
        """The same data, with a Spec that is known to be true of it."""
        copy = Tensor(self.builder, spec, self.name, self.is_constant)
        copy.literal, copy.elements, copy.unrounded = self.literal, self.elements, self.unrounded
        copy.origin = self.origin
        return copy


class Pass(NamedTuple):
    """What one pass of a loop gives: whether to go on, the new state, and items to stack."""

    continues: Value | None
    state: Sequence[Value]
    items: Sequence[Value] = ()


class _Unchecked(ConstraintSet):
    """Admits all that may hold. The reader has the constraints, and the worker checks each op."""

    def __init__(self, taken: Container[str]) -> None:
        super().__init__()
        self._names = (name for n in itertools.count() if (name := f"r{n}") not in taken)
        self.unplaced: set[str] = set()

    def admit(self, condition: Condition, node: str, reason: str, assumed: bool = False) -> bool:
        return condition is not False

    def fresh(self, lower: Dim, upper: Dim | None, origin: str, node: str) -> Expr:
        self.unplaced.add(name := next(self._names))
        return symbol(name)


def symbol_name(dim: Dim | float | None) -> str | None:
    """The name of `dim`, if it is a lone symbol."""
    is_lone = isinstance(dim, Expr) and len(dim.symbols) == 1 and dim == symbol(dim.symbols[0])
    return str(dim) if is_lone else None


class ModelBuilder(Builder):
    """Builds a model's `Executable`.

    Args:
        taken: The reader's symbols, whose names this must not use.

    Attributes:
        label: The name of the nodes that are being recorded.
    """

    def __init__(self, taken: Container[str]) -> None:
        self.label = ""
        self._taken, self._constraints = taken, _Unchecked(taken)
        self._setup, self._block = Block(), Block()
        self._specs: dict[str, Spec] = {}
        self._arguments: dict[str, str] = {}
        self._weights: dict[str, str] = {}
        self._constants: dict[str, HostArray] = {}
        self._by_contents: dict[object, Tensor] = {}
        self._seed = self.argument(SEED, Spec.of((), "int64"))
        self._pass_seed = self.full((), 0, "int64")
        self._draws = itertools.count()

    def _new(self, spec: Spec, is_constant: bool = False) -> Tensor:
        self._specs[name := f"%{len(self._specs)}"] = spec
        return Tensor(self, spec, name, is_constant)

    def parameter(self, spec: Spec) -> Tensor:
        """A further input of the current block."""
        self._block.parameters.append((tensor := self._new(spec)).name)
        return tensor

    def argument(self, name: str, spec: Spec) -> Tensor:
        """One of the model's inputs."""
        self._arguments[(tensor := self.parameter(spec)).name] = name
        return tensor

    def weight(self, key: str, spec: Spec) -> Tensor:
        """A tensor that the client has under `key`."""
        if key not in self._by_contents:
            self._by_contents[key] = tensor = self._new(spec, is_constant=True)
            self._weights[tensor.name] = key
        return self._by_contents[key]

    def constant(self, array: HostArray) -> Value:
        spec, data = spec_of(array), array.tobytes()
        is_uniform = data == data[: array.itemsize] * array.size
        if is_uniform and spec.dtype not in dtypes.COMPLEX:
            return self.full(spec.shape, array.flat[0].item() if array.size else 0, spec.dtype)
        if (spec, data) not in self._by_contents:
            self._by_contents[spec, data] = tensor = self._new(spec, is_constant=True)
            self._constants[tensor.name] = np.ascontiguousarray(array)
        return self._by_contents[spec, data]

    def seed(self, fixed: int | None) -> Value:
        """A seed that differs for each pass of a loop, and unless `fixed`, each call and run."""
        return self._pass_seed + (self._seed + next(self._draws) if fixed is None else fixed)

    def depends_on_data(self, *sizes: Dim) -> bool:
        return any(name not in self._taken for name in dims.symbols_of(*sizes))

    def measured(self, tensor: Tensor, axis: int) -> Dim:
        """A new symbol for a dim of `tensor`, which is read when the model runs."""
        size = self._constraints.fresh(0, None, "", "")
        self._constraints.unplaced.remove(str(size))
        self._block.sizes[str(size)] = Size(self._name_in(self._block, tensor), axis)
        return size

    def _name_in(self, block: Block, value: Value | None) -> str:
        assert isinstance(value, Tensor | None)
        if value is None or (node := value.literal) is None:
            return value.name if value else ""
        name = self._new(value.spec).name
        block.nodes.append(Node(node.op, (), node.attrs, [name], self.label))
        return name

    def record(self, op: Op, inputs: Sequence[Any], attrs: Attrs) -> Sequence[Value]:
        given = tuple([each.spec if each else None for each in inputs])
        if op.elementwise and any(spec and spec.dims is None for spec in given):
            scalars = tuple([spec and Spec.of((), spec.dtype) for spec in given])
            [result] = checked_call_of(op, scalars, attrs, lambda: self._constraints).outputs
            outputs = [self._new(Spec.unranked(result.dtype))]  # The worker will know the rank.
            self._append(self._block, op.name, inputs, attrs, outputs)
            return outputs
        specs = checked_call_of(op, given, attrs, lambda: self._constraints).outputs
        is_constant = all(each.is_constant for each in inputs if each) and not symbols_in(attrs)
        if not inputs:
            tensor = Tensor(self, specs[0], "", is_constant)
            tensor.literal = Node(op.name, (), attrs, ())
            return [tensor]
        if is_constant := is_constant and all(spec.is_concrete for spec in specs):
            stored = sum(each.spec.nbytes for each in inputs if each and not each.literal)
            limit = max(_ALWAYS_SMALL, _MAX_GROWTH * stored * (op.name != "broadcast_to"))
            is_constant = sum(spec.nbytes for spec in specs) <= limit and op.name != "require"
        block = self._setup if is_constant else self._block
        outputs = [self._new(Spec.of(spec.shape, spec.dtype), is_constant) for spec in specs]
        self._append(block, op.name, inputs, attrs, outputs)
        outputs[0].origin = Origin(op.name, inputs, attrs)
        for tensor in outputs if self._constraints.unplaced else ():
            for axis, dim in enumerate(tensor.shape):
                if (name := symbol_name(dim)) in self._constraints.unplaced:
                    self._constraints.unplaced.remove(name)
                    block.sizes[name] = Size(tensor.name, axis)
        return outputs

    def _append(
        self,
        block: Block,
        op: str,
        inputs: Sequence[Value | str | None],
        attrs: Attrs,
        outputs: Sequence[Tensor],
    ) -> None:
        names = [each if isinstance(each, str) else self._name_in(block, each) for each in inputs]
        block.nodes.append(Node(op, names, attrs, [each.name for each in outputs], self.label))

    @contextmanager
    def _nested(self) -> Iterator[Block]:
        outer = self._block, self.label, self._pass_seed
        self._block = Block()
        try:
            yield self._block
        finally:
            self._block, self.label, self._pass_seed = outer

    def _close(self, outputs: Sequence[Value]) -> None:
        self._block.close([self._name_in(self._block, each) for each in outputs])

    def _control(
        self,
        op: str,
        inputs: Sequence[Value | None],
        blocks: Mapping[str, Block],
        specs: Sequence[Spec],
        **attrs: object,
    ) -> list[Tensor]:
        captured = [*{name: None for block in blocks.values() for name in block.outer_names}]
        symbols = [*{name: None for block in blocks.values() for name in block.outer_symbols}]
        for name, block in blocks.items():
            names = [] if name == "empty" else [*block.parameters, *captured]
            attrs[name] = block.graph(names, symbols, self._specs)
        attrs["sizes"], outputs = (*map(symbol, symbols),), [*map(self._new, specs)]
        self._append(self._block, op, [*inputs, *captured], attrs, outputs)
        return outputs

    def branch(
        self, condition: Value, *branches: Callable[[], Sequence[Value]]
    ) -> Sequence[Tensor]:
        """The values of the first branch if `condition` holds, else of the second. Unranked."""
        blocks = {}
        for name, branch in zip(("then", "else"), branches):
            with self._nested() as blocks[name]:
                self._close(outputs := branch())
        return self._control("if", [condition], blocks, [Spec.unranked(o.dtype) for o in outputs])

    def loop(
        self,
        count: Value | None,
        condition: Value | None,
        state: Sequence[Value],
        body: Callable[[Tensor, list[Tensor]], Pass],
        keeps_shapes: bool = True,
    ) -> list[Tensor]:
        """The final state and then the stacked items, from ``body(index, state)``.

        Without `keeps_shapes` the state is unranked, for the caller to describe.
        """
        specs = [each.spec if keeps_shapes else Spec.unranked(each.dtype) for each in state]
        with self._nested() as block:
            index, *carried = map(self.parameter, (Spec.of((), "int64"), *specs))
            self._pass_seed = (self._pass_seed + index + 1) * _SEED_STRIDE
            continues, after, items = body(index, carried)
            inner = {*block.sizes}
            self._close([continues or self.full((), True, "bool"), *after, *items])
        shapes = [
            [dim if inner.isdisjoint(dims.symbols_of(dim)) else None for dim in item.shape]
            for item in items
        ]
        with self._nested() as empty:
            zeroed = ([0, *(dim or 0 for dim in shape)] for shape in shapes)
            self._close([self.full(shape, 0, item.dtype) for shape, item in zip(zeroed, items)])
        specs += [Spec.unranked(item.dtype) for item in items]
        blocks, inputs = {"body": block, "empty": empty}, [count, condition, *state]
        outputs = self._control("loop", inputs, blocks, specs, carried=len(state))
        for n, shape in enumerate(shapes, len(state)):
            sizes = enumerate([None, *shape])
            known = [self.measured(outputs[n], axis) if d is None else d for axis, d in sizes]
            outputs[n] = outputs[n].described(Spec.of(known, outputs[n].dtype))
        return outputs

    def finish(self, outputs: Sequence[Value]) -> Executable:
        main, setup = self._block, self._setup
        self._close(outputs)
        setup.close(main.outer_names)
        weights = [name for name in setup.outer_names if name in self._weights]
        constants = [name for name in setup.outer_names if name in self._constants]
        arguments = [name for name in main.parameters if name in main.used]
        graph = setup.graph(stored := [*weights, *constants], (), self._specs)
        return Executable(
            replace(graph, inputs=dict(zip(graph.inputs, map(self._specs.__getitem__, stored)))),
            [self._weights[name] for name in weights],
            [self._constants[name] for name in constants],
            main.graph([*arguments, *main.outer_names], main.outer_symbols, self._specs),
            [self._arguments[name] for name in arguments],
            main.outer_symbols,
        )
