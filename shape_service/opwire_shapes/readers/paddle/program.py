"""Reads the JSON of a PIR program, and translates its blocks."""

import itertools
import json
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnx import ModelProto, helper

from opwire_ops import dtypes
from opwire_ops.errors import Error, InvalidArgument, quote
from opwire_ops.inference import Inference
from opwire_shapes.engine.infer import Options
from opwire_shapes.limits import MAX_NESTING, Budget, check_count
from opwire_shapes.lowering.operands import Unsupported
from opwire_shapes.readers.onnx.decoding import CODES, malformed
from opwire_shapes.readers.onnx.model import infer_model
from opwire_shapes.readers.paddle import ops as _registers_translations  # noqa: F401
from opwire_shapes.readers.paddle.emitter import HIDDEN, TRANSLATIONS, Emitter, Var

_OPSET, _DOMAIN = 20, "pd_op"
_ELEMENTS = dict(
    zip(
        ("bool", "ui8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64", "c64", "c128"),
        ("bool", "uint8", *dtypes.SIGNED, *dtypes.FLOAT, *dtypes.COMPLEX),
        strict=True,
    )
)
# What Python raises when the JSON lacks a part of a program, or has another kind of thing there.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

Json = Any
Values = ChainMap[int, Any]


def _attribute(tagged: Json) -> Any:
    if "VD" in tagged:
        return float(tagged["VD"])
    return [*map(_attribute, tagged["D"])] if tagged["#"] == "0.a_array" else tagged.get("D")


def _declared(kind: Json, name: str = "") -> Any:
    """A Var for a tensor's type, and a list for packed ones."""
    if kind["#"] == "0.t_vec":
        return [*map(_declared, kind["D"])]
    if kind["#"] != "0.t_dtensor":
        return Var(name, (), dtypes.UNKNOWN)
    dtype = _ELEMENTS.get(kind["D"][0]["#"].removeprefix("0.t_"), dtypes.UNKNOWN)
    return Var(name, [int(dim) for dim in kind["D"][1]], dtype, None, dtype)


def _written_operand(op: Json) -> int | None:
    """The value that an op changes in place. Later ops may read it under its old id."""
    name = op["#"].partition(".")[2]
    if not name.endswith("_") or name == "batch_norm_" or not op["I"]:
        return None
    return int(op["I"][name == "assign_out_"]["%"])


def _blocks(op: Json) -> list[Json]:
    return [region["blocks"][0] for region in op.get("regions", ())]


def _written(blocks: Sequence[Json]) -> Iterator[int | None]:
    for op in (op for block in blocks for op in block["ops"]):
        yield _written_operand(op)
        yield from _written(_blocks(op))


class _Translator:
    def __init__(self, budget: Budget) -> None:
        self.model = ModelProto(ir_version=9, opset_import=[helper.make_opsetid("", _OPSET)])
        self._budget, self._fetches = budget, dict[int, str]()
        self._stored: list[Var] = []

    def translate(self, block: Json) -> None:
        graph = self.model.graph
        self._block(Emitter(graph, itertools.count()), block, ChainMap({0: None}))
        for _, name in sorted(self._fetches.items()):
            graph.output.add(name=name)
        if not graph.output:
            raise malformed("it has no fetch op, and so no outputs")
        for key, var in enumerate(sorted(self._stored, key=lambda var: var.name)):
            code = CODES[var.dtype]
            graph.initializer.add(name=var.name, dims=var.dims, data_type=code, doc_string=str(key))

    def _block(self, g: Emitter, block: Json, values: Values) -> list[Any]:
        """Translate a block, and give what it yields."""
        check_count(len(values.maps) - 1, "nested blocks", MAX_NESTING)
        self._budget.spend(len(block["ops"]))
        for op in block["ops"]:
            self._budget.check()
            if op["#"] == "p":
                self._weight(op, values)
                continue
            try:
                operands = [values[each["%"]] for each in op["I"]]
            except KeyError as missing:
                raise malformed(f"{quote(op['#'])} reads %{missing} before it is defined") from None
            if op["#"] == "2.yield":
                return operands
            try:
                self._op(g, op, operands, values)
            except _MALFORMED as error:
                if isinstance(error, Error):
                    raise
                raise malformed(f"{g.label}: its operands or attributes do not fit it") from None
        return []

    def _weight(self, op: Json, values: Values) -> None:
        var = _declared(op["O"]["TT"], op["A"][3])
        self._stored += [var] * bool(op["OA"][0])
        values[op["O"]["%"]] = var if op["OA"][0] else None  # Such as an LSTM's dropout state.

    def _op(self, g: Emitter, op: Json, operands: list[Any], values: Values) -> None:
        dialect, _, name = op["#"].partition(".")
        attrs = {each["N"]: _attribute(each["AT"]) for each in op.get("A", ())}
        ids = [int(each["%"]) for each in op["O"]]
        declared = [_declared(each["TT"]) for each in op["O"]]
        g.label = f"{attrs.get('struct_name', '')}{name}" + "".join(f" %{n}" for n in ids[:1])
        if dialect == "0" and name in ("combine", "split", "slice"):
            packed = operands[0] if name != "combine" else [operands]
            values.update(zip(ids, packed[attrs.get("index", 0) :]))
        elif name == "data":
            var = values[ids[0]] = replace(declared[0], name=attrs["name"])
            dims = [dim if dim >= 0 else None for dim in var.dims]
            self.model.graph.input.append(
                helper.make_tensor_value_info(var.name, CODES[var.dtype], dims)
            )
        elif name == "fetch":
            # An input that is returned as it is, or a value that is returned twice, repeats a name.
            if (own := attrs["name"]) not in (operands[0].name, *self._fetches.values()):
                g.node("Identity", operands, [own])
            self._fetches[attrs["col"]] = own
        else:
            if name in ("if", "while"):
                results = self._control(g, name, _blocks(op), operands, values)
            else:
                g.result = next(iter(declared), Var("", (), dtypes.UNKNOWN))
                results = _translated(g, name, operands, attrs, declared)
            for number, result, kind in zip(ids, results, declared):
                values[number] = _defined(g, f"%{number}", result, kind, name, operands)
            if written := _written_operand(op):
                values[written] = values[ids[0]]

    def _control(
        self, g: Emitter, name: str, blocks: list[Json], operands: list[Var], values: Values
    ) -> list[str]:
        """An `if` or a `while`. The outer values that it changes in place become results too."""
        changed = [n for n in dict.fromkeys(_written(blocks)) if n and n in values]
        graphs = []
        for block in blocks:
            inner, local = g.nested(), values.new_child()
            if name == "while":
                names = [inner.new_name() for _ in range(2 + len(block["args"]) + len(changed))]
                inner.graph.input.extend(map(helper.make_empty_tensor_value_info, names))
                for each, own in zip(block["args"], names[2:]):
                    local[each["#"]] = _declared(each["TT"], own)
                for number, own in zip(changed, names[2 + len(block["args"]) :]):
                    local[number] = replace(values[number], name=own, contents=None)
            given = [*self._block(inner, block, local), *map(local.__getitem__, changed)]
            graphs.append(inner.give([var.name for var in given]))
        if not (count := len(graphs[0].output) - (name == "while")):
            return []
        if name == "if":
            results = g.outputs(
                "If", count, operands[0], then_branch=graphs[0], else_branch=graphs[1]
            )
        else:
            state = [*operands[1:], *map(values.__getitem__, changed)]
            results = g.outputs("Loop", count, None, operands[0], *state, body=graphs[0])
        for number, own in zip(changed, results[count - len(changed) :]):
            values[number] = replace(values[number], name=own, contents=None)
        return results


def _translated(
    g: Emitter, name: str, operands: list[Any], attrs: dict[str, Any], declared: list[Any]
) -> list[Any]:
    """An op's results. One that has no translation becomes a node that has no rule."""
    if entry := TRANSLATIONS.get(name) or TRANSLATIONS.get(name.removesuffix("_")):
        facts = {**attrs, "op": name.removesuffix("_"), "declared": declared}
        try:
            results = entry[0](
                g, *operands, **{key: facts[key] for key in entry[1] if key in facts}
            )
            return [results] if isinstance(results, str) else [*results]
        except Unsupported as feature:
            name = f"{name} {feature}"
    flat = [var for each in operands for var in (each if isinstance(each, list) else [each])]
    results = [[g.new_name() for _ in d] if isinstance(d, list) else g.new_name() for d in declared]
    outputs = [own for each in results for own in (each if isinstance(each, list) else [each])]
    g.node(name, flat, outputs or [g.new_name()])
    g.graph.node[-1].domain = _DOMAIN
    return results


def _defined(
    g: Emitter, name: str, result: Any, declared: Any, op: str, operands: list[Any]
) -> Any:
    """A result under the program's own name for it."""
    if isinstance(declared, list):
        pairs = enumerate(zip(result, declared, strict=True))
        return [_defined(g, f"{name}.{n}", *pair, op, operands) for n, pair in pairs]
    if isinstance(result, Var):  # The translation knows better than the file.
        result, declared = result.name, replace(declared, dtype=result.dtype)
    elif op != "cast" and operands and isinstance(first := operands[0], Var):
        is_inherited = declared.dtype == first.declared_dtype
        declared = replace(declared, dtype=first.dtype) if is_inherited else declared
    if result is None:
        return None
    g.node("Identity", [result], [name])
    return replace(declared, name=name, contents=g.contents.get(result))


def read_program(text: bytes, budget: Budget) -> ModelProto:
    """A program as an ONNX model. Each weight's key is its position in the .pdiparams file."""
    try:
        file = json.loads(text)
    except RecursionError:
        raise InvalidArgument("the program nests too deeply.", "LIMIT_EXCEEDED") from None
    except ValueError as error:
        raise malformed(f"it is damaged or cut short, and so not JSON ({error})") from None
    translator = _Translator(budget)
    try:
        if file["base_code"]["magic"] != "pir":
            raise KeyError
        translator.translate(_blocks(file["program"])[0])
    except RecursionError:
        raise InvalidArgument("the program nests too deeply.", "LIMIT_EXCEEDED") from None
    except _MALFORMED as error:
        if isinstance(error, Error):
            raise
        raise malformed("its JSON is not that of a program from paddle.jit.save") from None
    budget.start_pass()
    return translator.model


def infer_program(text: bytes, options: Options) -> Inference:
    """The Spec of each value of a program. A result is called by its id, as ``%7``."""
    found = infer_model(read_program(text, options.budget), options)
    own = {name: spec for name, spec in found.values.items() if not name.startswith(HIDDEN)}
    return replace(found, values=own)
