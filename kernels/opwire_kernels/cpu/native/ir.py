"""Writing LLVM IR by running Python: operators on a `Value` emit instructions.

The body of ``for i in e.range(n)`` or of ``with e.when(condition)`` runs once, and emits the
body of the loop or the branch.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from opwire_kernels.cpu.native.target import Target

Operand: TypeAlias = "Value | float"

# How each dtype lies in memory. Loading widens half floats to float32.
_STORED = {"float64": "double", "float32": "float", "float16": "half", "bfloat16": "i16"}
_STORED |= {"int64": "i64", "int32": "i32", "bool": "i8", "uint8": "i8"}
_BITS = {"double": 64, "float": 32, "half": 16, "i64": 64, "i32": 32, "i16": 16, "i8": 8, "i1": 1}
_FLOATS = ("double", "float", "half")


def _operator(
    of_integers: str, of_floats: str = "", is_reversed: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def emit(value: "Value", other: Operand) -> "Value":
        left, right = value.e.alike(value, other)[:: -1 if is_reversed else 1]
        op = of_floats if left.kind in _FLOATS else of_integers
        kind = "i1" if "cmp" in op else left.kind
        return value.e.emit(f"{op} {left}, {right.name}", kind, left.lanes)

    return emit


class Value:
    """A scalar, or a vector of `lanes` elements, whose LLVM type is `kind`. Integers are signed."""

    def __init__(self, e: "Emitter", name: str, kind: str, lanes: int = 0) -> None:
        self.e, self.name, self.kind, self.lanes = e, name, kind, lanes
        self.type = f"<{lanes} x {kind}>" if lanes else kind

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the code runs: use Emitter.when")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # Neither may be negative.
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    shift_unsigned = _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __neg__(self) -> "Value":
        if self.kind in _FLOATS:
            return self.e.emit(f"fneg {self}", self.kind, self.lanes)
        return self.like(0) - self

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __invert__(self) -> "Value":
        return self ^ -1

    @property
    def bits(self) -> int:
        return _BITS[self.kind]

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        scalar = f"f{self.bits}" if self.kind in _FLOATS else self.kind
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def like(self, number: float) -> "Value":
        return self.e.constant(number, self.kind).splat(self.lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        one = self.e.emit(f"insertelement <1 x {self.kind}> poison, {self}, i32 0", self.kind, 1)
        return one.shuffle(one, [0] * lanes)

    def shuffle(self, other: "Value", picks: Sequence[int]) -> "Value":
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.e.emit(f"shufflevector {self}, {other}, {mask}", self.kind, len(picks))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """The lanes combined into a scalar, by halves."""
        if self.lanes == 1:
            return self.e.emit(f"extractelement {self}, i32 0", self.kind)
        halves = (range(self.lanes // 2), range(self.lanes // 2, self.lanes))
        return combine(*(self.shuffle(self, half) for half in halves)).fold(combine)

    def convert(self, op: str, kind: str) -> "Value":
        """The result of a conversion instruction such as ``zext`` or ``bitcast``."""
        if kind == self.kind:
            return self
        to = Value(self.e, "", kind, self.lanes).type
        return self.e.emit(f"{op} {self} to {to}", kind, self.lanes)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """An intrinsic, such as ``fma``, whose arguments and result have one type."""
        first, *rest = self.e.alike(self, *others)
        return self.e.call(f"llvm.{name}.{first.suffix}", [first, *rest], first.kind, first.lanes)

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        yes, no = self.e.alike(if_true, if_false)
        yes, no = (each.splat(self.lanes or each.lanes) for each in (yes, no))
        return self.e.emit(f"select {self}, {yes}, {no}", yes.kind, yes.lanes)

    def pointer(self, dtype: str) -> "Pointer":
        return Pointer(self.e, self.convert("inttoptr", "ptr").name, dtype)


class Pointer(Value):
    """The address of an element of `dtype`. Offsets count elements."""

    def __init__(self, e: "Emitter", name: str, dtype: str) -> None:
        super().__init__(e, name, "ptr")
        self.dtype, self._stored = dtype, _STORED[dtype]

    def __add__(self, offset: Operand) -> "Pointer":
        text = f"getelementptr {self._stored}, {self}, {self.e.value(offset)}"
        return self.e.emit(text, "ptr").pointer(self.dtype)

    def __getitem__(self, offset: Operand) -> Value:
        return (self + offset).load(0)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        is_number = not isinstance(value, Value)
        (self + offset).store(self.e.constant(value, self._stored) if is_number else value)  # type: ignore[arg-type]

    def load(self, lanes: int | None = None, mask: Value | None = None) -> Value:
        """A vector. The lanes that `mask` leaves out are not read, and are zero."""
        e, lanes = self.e, self.e.lanes if lanes is None else lanes
        zero = Value(e, "zeroinitializer", self._stored, lanes)
        if mask is None:
            found = e.emit(f"load {zero.type}, {self}, align 1", zero.kind, lanes)
        else:
            arguments = [self, e.constant(1, "i32"), mask, zero]
            found = e.call(f"llvm.masked.load.{zero.suffix}.p0", arguments, zero.kind, lanes)
        if self.dtype == "bfloat16":
            return (found.convert("zext", "i32") << 16).convert("bitcast", "float")
        if self.dtype == "bool":
            return found.differs(0)
        return found.convert("fpext", "float") if self.dtype == "float16" else found

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.e.do(f"store {value}, {self}, align 1")
        else:
            arguments = [value, self, self.e.constant(1, "i32"), mask]
            self.e.call(f"llvm.masked.store.{value.suffix}.p0", arguments)

    def prefetch(self) -> None:
        """Ask for a line in the second cache. Any address is harmless."""
        hints = [self.e.constant(each, "i32") for each in (0, 2, 1)]
        self.e.call("llvm.prefetch.p0", [self, *hints])

    def address(self) -> Value:
        return self.convert("ptrtoint", "i64")


class Variable:
    """A value that changes, and that LLVM keeps in a register."""

    def __init__(self, first: Value) -> None:
        self._first, self._cell = first, first.e.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        first = self._first
        return first.e.emit(f"load {first.type}, {self._cell}", first.kind, first.lanes)

    def set(self, value: Operand) -> None:
        self._first.e.do(f"store {self._first.e.alike(self._first, value)[1]}, {self._cell}")


class Emitter:
    """A module under construction, whose arithmetic is in the dtype `real`.

    Attributes:
        lanes: The elements of `real` in a vector.
    """

    def __init__(self, target: Target, real: str) -> None:
        self.target, self.real, self.kind = target, real, _STORED[real]
        self.itemsize = _BITS[self.kind] // 8
        self.lanes = target.vector_bytes // self.itemsize
        self.subroutines: dict[object, Value] = {}
        self._numbers = itertools.count()
        self._definitions: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._definitions.values())

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, kind: str, lanes: int = 0) -> Value:
        self.do(f"{(name := self.fresh('%v'))} = {text}")
        return Value(self, name, kind, lanes)

    def constant(self, number: float, kind: str) -> Value:
        if kind not in _FLOATS:
            return Value(self, str((int(number) + 2**63) % 2**64 - 2**63), kind)
        if kind == "float":
            [number] = struct.unpack("f", struct.pack("f", number))
        return Value(self, f"0x{struct.pack('>d', number).hex()}", kind)

    def value(self, operand: Operand) -> Value:
        """`operand`, with a Python int as an int64 and a float as a `real`."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, bool):
            return self.constant(operand, "i1")
        return self.constant(operand, self.kind if isinstance(operand, float) else "i64")

    def vector(self, operand: Operand) -> Value:
        return self.value(operand).splat(self.lanes)

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands in one type: numbers take the values' kind, and scalars their lanes."""
        values = [each for each in operands if isinstance(each, Value)] or [self.value(operands[0])]
        kind, lanes = values[0].kind, max(each.lanes for each in values)
        typed = (
            each if isinstance(each, Value) else self.constant(each, kind) for each in operands
        )
        return [each.splat(lanes) for each in typed]

    def min(self, left: Operand, right: Operand) -> Value:
        return self.value(left).intrinsic("smin", right)

    def max(self, left: Operand, right: Operand) -> Value:
        return self.value(left).intrinsic("smax", right)

    def lane_numbers(self) -> Value:
        numbers = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
        return Value(self, f"<{numbers}>", "i32", self.lanes)

    def first_lanes(self, count: Value) -> Value:
        """The mask of the lanes below `count`, which may be any number."""
        count = self.max(self.min(count, self.lanes), 0)
        return self.lane_numbers() < count.convert("trunc", "i32")

    def allocate(self, type_: str) -> Value:
        self._allocations.append(f"{(name := self.fresh('%v'))} = alloca {type_}, align 64")
        return Value(self, name, "ptr")

    def local(self, count: int, dtype: str) -> Pointer:
        """A small array on the stack."""
        return self.allocate(f"[{count} x {_STORED[dtype]}]").pointer(dtype)

    def variable(self, first: Operand) -> Variable:
        return Variable(self.value(first))

    def call(
        self,
        callee: str | Pointer,
        arguments: Sequence[Operand],
        kind: str = "void",
        lanes: int = 0,
    ) -> Value:
        """Call a function by its address or its name. An unknown name is the C library's."""
        values, result = [*map(self.value, arguments)], Value(self, "", kind, lanes)
        if isinstance(callee, str):
            types = ", ".join(each.type for each in values)
            self._definitions.setdefault(callee, f"declare {result.type} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        text = f"call {result.type} {name}({', '.join(map(str, values))})"
        if kind != "void":
            return self.emit(text, kind, lanes)
        self.do(text)
        return result

    def define(
        self, name: str, body: Callable[..., Any], like: Sequence[Value], is_public: bool = False
    ) -> str:
        """Emit a function whose parameters have the types of `like`. Returns its result's kind."""
        outer, self._allocations, self._lines = (self._allocations, self._lines), [], []
        parameters = [
            Pointer(self, self.fresh("%v"), each.dtype)
            if isinstance(each, Pointer)
            else Value(self, self.fresh("%v"), each.kind, each.lanes)
            for each in like
        ]
        result = body(self, *parameters)
        kind = "void" if result is None else str(result.kind)
        self.do("ret void" if result is None else f"ret {result}")
        head = f"{kind} @{name}({', '.join(map(str, parameters))}) nounwind noinline"
        lines = "\n".join(self._allocations + self._lines)
        self._definitions[name] = f"define {'' if is_public else 'internal'} {head} {{\n{lines}\n}}"
        self._allocations, self._lines = outer
        return kind

    def _start(self, label: str) -> None:
        self.do(f"br label %{label}\n{label}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, end = self.fresh("then"), self.fresh("end")
        self.do(f"br {condition}, label %{then}, label %{end}\n{then}:")
        yield
        self._start(end)

    def either(self, condition: Value) -> Iterator[bool]:
        """``for holds in e.either(condition)`` emits a branch for each outcome."""
        for holds in (True, False):
            with self.when(condition if holds else ~condition):
                yield holds

    def cases(self, value: Value, options: Sequence[int]) -> Iterator[int]:
        """Each of `options`, within a branch that is taken if `value` equals it."""
        for option in options:
            with self.when(value.equals(option)):
                yield option

    @contextmanager
    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        self._start(head := self.fresh("loop"))
        with self.when(condition()):
            yield
            self.do(f"br label %{head}\n{self.fresh('unreachable')}:")

    def range(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.loop(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def blocks(self, stop: Operand, size: Operand) -> Iterator[tuple[Value, Value]]:
        """The start and the length of each block of ``range(stop)``."""
        for start in self.range(stop, step=size):
            yield start, self.min(stop - start, size)

    def vectors(self, count: Value) -> Iterator[tuple[Value, Value | None]]:
        """The start and the mask of each vector of ``range(count)``. Whole ones have no mask."""
        whole = count & -self.lanes
        for start in self.range(whole, step=self.lanes):
            yield start, None
        with self.when(whole < count):
            yield whole, self.first_lanes(count - whole)

    def leave(self) -> None:
        """Return from a function that has no result."""
        self.do(f"ret void\n{self.fresh('unreachable')}:")


def subroutine(body: Callable[..., Value | None]) -> Callable[..., Value]:
    """Emit ``body(e, ...)`` as a function, once for each set of types and keyword arguments."""

    @functools.wraps(body)
    def call(e: Emitter, *arguments: Operand, **constants: Any) -> Value:
        values = [*map(e.value, arguments)]
        types = [each.dtype if isinstance(each, Pointer) else each.type for each in values]
        key = (body, *types, *constants.items())
        if key not in e.subroutines:
            name = e.fresh(f"{body.__name__}.")
            kind = e.define(name, functools.partial(body, **constants), values)
            e.subroutines[key] = Value(e, name, kind)
        return e.call(e.subroutines[key].name, values, e.subroutines[key].kind)

    return call
