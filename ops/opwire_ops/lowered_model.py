"""A model from a file, rewritten as graphs of catalog ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opwire_ops.dtypes import HostArray
from opwire_ops.graph import Graph
from opwire_ops.inference import Constraint
from opwire_ops.spec import Spec

SEED = ""  # Among a graph's arguments, the seed of its random ops. No input has this name.


@dataclass(frozen=True)
class Executable:
    """A graph to run once on a model's weights, and one to run for each call.

    Attributes:
        setup: It takes `weights`, and then `constants`.
        weights: The keys of tensors that the client left out of the model.
        graph: It takes `arguments`, and then the outputs of `setup`.
        arguments: Names of the model's inputs, or `SEED`.
        numbers: For the graph's symbols ``n0``, ``n1`` and so on, the inputs' symbol that it is.
    """

    setup: Graph
    weights: Sequence[str]
    constants: Sequence[HostArray]
    graph: Graph
    arguments: Sequence[str]
    numbers: Sequence[str]


@dataclass(frozen=True)
class LoweredModel:
    """A model's interface, and what computes it.

    Attributes:
        inputs: As the model declares them.
        optional_inputs: Further inputs, which have defaults.
        executable: None if it depends on the inputs' actual shapes, and on `needed_values`.
        needed_values: The inputs whose contents decide what the executable is.
    """

    inputs: Mapping[str, Spec]
    optional_inputs: Mapping[str, Spec]
    outputs: Sequence[tuple[str, Spec]]
    constraints: Sequence[Constraint]
    executable: Executable | None
    needed_values: Sequence[str] = ()
