"""The cases that the onnx package builds for each of its ops."""

import random

import onnx
import pytest

import opwire as ow
from opwire_shapes.readers.onnx.control_flow import CONTROL_FLOW
from opwire_shapes.readers.onnx.registry import RULES
from support.onnx_models import broken, check_shapes
from support.onnx_node_cases import mutated, node_cases, variant


@pytest.fixture
def cases():
    return [case[:4] for case in node_cases()]


@pytest.mark.parametrize(
    ("gives_constants", "hides_sizes", "is_short", "least_exact"),
    [
        pytest.param(False, False, True, 0.83, marks=pytest.mark.models),
        (True, False, True, 0.96),
        pytest.param(True, True, True, 0.95, marks=pytest.mark.models),
        pytest.param(False, True, True, 0.75, marks=pytest.mark.models),
        pytest.param(False, True, False, 0.75, marks=pytest.mark.models),
        pytest.param(True, True, False, 0.9, marks=pytest.mark.models),
    ],
)
def test_none_is_wrong(shapes, cases, gives_constants, hides_sizes, is_short, least_exact):
    ranked, exact, wrong = 0, 0, []
    # With symbols, the long bodies of functions take most of the time.
    cases = [
        case for case in cases if is_short == (len(case[1].graph.node) < 30 or not hides_sizes)
    ]
    for name, model, inputs, outputs in cases:
        changed, binding = variant(model, inputs, random.Random(name), gives_constants, hides_sizes)
        try:
            inference = shapes.infer_onnx(changed)
            if constraint := broken(inference, binding):
                assert constraint.assumed, constraint
                continue
            inexact = check_shapes(inference, outputs, binding)
        except (ow.Error, AssertionError) as error:
            wrong.append((name, str(error)[:300]))
            continue
        specs = inference.outputs
        ranked += all(spec.dims is not None and spec.dtype != "unknown" for spec in specs)
        exact += not inexact
    print(f"of {len(cases)}: {ranked} have their dtypes and ranks, and {exact} are exact")
    assert not wrong
    assert ranked >= 0.9 * len(cases)
    assert exact >= least_exact * len(cases)


def test_every_op_of_the_default_domain_has_a_rule():
    """Ops that a later onnx adds are unknown ops, and do not fail this test."""
    schemas = onnx.defs.get_all_schemas_with_history()
    ops = {each.name for each in schemas if not each.domain and each.since_version <= 29}
    assert ops <= {*RULES, *CONTROL_FLOW}


def test_a_strange_node_is_inferred_or_refused(shapes, cases):
    rng, refused, bugs = random.Random(0), 0, []
    small = [case for case in cases if len(case[1].graph.node) < 9]
    for name, model, inputs, _ in small:
        changed, _ = variant(model, inputs, rng, rng.random() < 0.7, rng.random() < 0.5)
        try:
            shapes.infer_onnx(mutated(mutated(changed, rng), rng))
        except ow.InvalidArgument:
            refused += 1
        except ow.Error as error:
            bugs.append((name, str(error)))
    assert not bugs
    assert 0.2 < refused / len(small) < 0.8
