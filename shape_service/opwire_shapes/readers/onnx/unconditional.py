"""Inference of the shapes that hold for every input on which a runtime gives an answer."""

from collections import ChainMap
from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from opwire_ops.inference import Inference, Rule
from opwire_ops.spec import Spec
from opwire_shapes.contents.tensors import UNKNOWN, SequenceSpec
from opwire_shapes.engine.infer import Options, infer
from opwire_shapes.engine.values import Value
from opwire_shapes.limits import Budget
from opwire_shapes.readers.onnx.model import Location, ModelFrontend, Values, reads

_READ_ONLY_SHAPES = ("Shape", "Size")


def _are_needed(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[bool]:
    """For each node, whether its data reaches an output. An optimiser may remove any other."""
    wanted, found = set(outputs), []
    for node in reversed(nodes):
        found.append(is_needed := not wanted.isdisjoint(filter(None, node.output)))
        if is_needed and node.op_type not in _READ_ONLY_SHAPES:
            wanted.update(reads(node))
    return found[::-1]


class _UnconditionalFrontend(ModelFrontend):
    """A frontend that assumes nothing, and uses only the requirements of nodes that must run."""

    is_unconditional = True

    def _run_body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], values: Values, location: Location
    ) -> None:
        start = 0
        for position, is_needed in enumerate(_are_needed(nodes, outputs)):
            if not is_needed:
                self._run_nodes(nodes[start:position], values, location)
                self._run_removable(nodes[position], values, location)
                start = position + 1
        self._run_nodes(nodes[start:], values, location)

    def _run_removable(self, node: NodeProto, values: Values, location: Location) -> None:
        """Infer a node that may never run. If it requires anything, only its ranks are kept."""
        tried: dict[str, Value] = {}
        maps = values.maps if isinstance(values, ChainMap) else [values]
        with self.walk.scope(True) as scope:
            self._run_nodes([node], ChainMap(tried, *maps), location)
        if not scope.constraints:
            self._run_nodes([node], values, location)
            return
        for name, value in tried.items():
            values[name] = self.walk.value(self._with_new_sizes(value), name, value.step)

    def _with_new_sizes(self, value: Value) -> Spec:
        spec, solver = value.spec, self.walk.solver
        if spec.dims is None:
            return UNKNOWN if isinstance(spec, SequenceSpec) else spec
        sizes = [solver.unrelated(0, None, "a size", value.name) for _ in spec.dims]
        return Spec.of(sizes, spec.dtype)


def infer_unconditionally(model: ModelProto, rules: Sequence[Rule], budget: Budget) -> Inference:
    """The shapes that follow from the model's own declarations and `rules`, and nothing else."""
    options = Options(rules=rules, budget=budget)
    budget.start_pass()
    return infer(_UnconditionalFrontend(_without_defaults(model), options), options)


def _without_defaults(model: ModelProto) -> ModelProto:
    """A copy without the initializers that a caller can override, as it can from IR version 4."""
    copy = ModelProto()
    copy.CopyFrom(model)
    inputs = {each.name for each in model.graph.input} if model.ir_version >= 4 else set()
    dense, sparse = copy.graph.initializer, copy.graph.sparse_initializer
    del dense[:], sparse[:]
    dense.extend(each for each in model.graph.initializer if each.name not in inputs)
    sparse.extend(each for each in model.graph.sparse_initializer if each.values.name not in inputs)
    return copy
