"""ONNX models to test with, and ONNX Runtime as the judge of their shapes."""

import contextlib

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from support.cases import ROOT, load
from support.expressions import evaluate

MODELS = load("onnx/models.jsonl")
_OTHER_DOMAINS = '"acme" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3'


def path_of(entry):
    if "hub" not in entry:
        return ROOT / "tests/data/onnx" / f"{entry['id']}.onnx"
    from huggingface_hub import hf_hub_download

    hub = entry["hub"]
    return hf_hub_download(hub["repo"], hub["file"], revision=hub["revision"])


def build(inputs, body, opset=19, more="", **constants):
    """A model from ONNX's text form. Its output is `y`, and `constants` are int64."""
    for name, value in constants.items():
        kind = f"int64[{len(value)}]" if isinstance(value, list) else "int64"
        body = f"{name} = Constant<value = {kind} {{{str(value).strip('[]')}}}>() {body}"
    header = f'<ir_version: 9, opset_import: ["" : {opset}, {_OTHER_DOMAINS}]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float y) {{ {body} }} {more}")
    model.graph.output[0].ClearField("type")
    return model


def feeds_for(entry, binding):
    rng, feeds = np.random.default_rng(0), {}
    for name, spec in entry["inputs"].items():
        shape = [evaluate(dim, binding) for dim in spec["shape"]]
        [(kind, given)] = spec["fill"].items()
        if kind == "randint":
            data = rng.integers(*given, shape)
        elif kind == "normal":
            data = rng.normal(0, given, shape)
        else:
            data = np.broadcast_to(evaluate(given, binding) if kind == "dim" else given, shape)
        feeds[name] = np.array(data, spec["dtype"])
    return feeds


def random_feeds(model, binding, rng):
    feeds = {}
    for each in model.graph.input:
        tensor = each.type.tensor_type
        shape = [evaluate(d.dim_param or d.dim_value, binding) for d in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds[each.name] = np.array(rng.normal(0, 2, shape)).astype(dtype)
    return feeds


def peer(model):
    """ONNX Runtime, unoptimised, as a function from feeds to the outputs of a path or a model."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = ort.InferenceSession(source, options)
    return lambda feeds: session.run(None, feeds)


def assert_same(got, wanted, tolerance=1e-4):
    """Floats may differ by `tolerance` times the largest of their array."""
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-3)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * float(largest))


class Runner:
    """Runs a model unoptimised, and gives every tensor that its nodes make."""

    def __init__(self, model, hides_shapes=False):
        probe = onnx.ModelProto()
        probe.CopyFrom(model)
        self._names = [name for node in probe.graph.node for name in node.output if name]
        del probe.graph.value_info[:], probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._names)
        for each in probe.graph.input if hides_shapes else ():
            each.type.tensor_type.ClearField("shape")
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_reuse, options.log_severity_level = False, 4
        self._session = ort.InferenceSession(probe.SerializeToString(), options)

    def __call__(self, feeds):
        results = zip(self._names, self._session.run(self._names, feeds))
        return {name: array for name, array in results if isinstance(array, np.ndarray)}


def check_shapes(inference, arrays, binding):
    """Assert that nothing inferred is false. Gives the names of the tensors that are not exact.

    A symbol that depends on data takes its value from the first dim that it alone explains.
    """
    sizes, inexact = dict(binding), []
    for name, array in arrays.items():
        spec = inference.values[name]
        note = (name, str(spec), array.shape, sizes)
        assert spec.dtype in (
            "unknown",
            "string" if array.dtype.kind in "OU" else array.dtype.name,
        ), note
        if spec.dims is None or any(s not in binding for d in spec.dims for s in symbols_of(d)):
            inexact.append(name)
        if spec.dims is None:
            continue
        assert len(spec.dims) == array.ndim, note
        claims = [*zip(spec.dims, array.shape), *zip(spec.values or (), array.flat)]
        for dim, size in claims:
            if len(unbound := [s for s in symbols_of(dim) if s not in sizes]) == 1:
                solve(dim, int(size), unbound[0], sizes)
            if all(symbol in sizes for symbol in symbols_of(dim)):
                assert evaluate(dim, sizes) == size, note
    for symbol in inference.symbols:
        if all(
            s in sizes for s in (symbol.name, *symbols_of(symbol.lower), *symbols_of(symbol.upper))
        ):
            assert evaluate(symbol.lower, sizes) <= sizes[symbol.name], (symbol, sizes)
            assert symbol.upper is None or sizes[symbol.name] <= evaluate(symbol.upper, sizes), (
                symbol,
                sizes,
            )
    return inexact


def symbols_of(dim):
    return getattr(dim, "symbols", ())


def solve(dim, size, name, sizes):
    """Bind `name`, if `dim` is linear in it."""
    if dim.depth == 0:
        first, second, third = (evaluate(dim, {**sizes, name: n}) for n in range(3))
        if second - first == third - second != 0:
            sizes[name] = (size - first) // (second - first)


def broken(inference, binding):
    """A constraint on the inputs that `binding` does not meet: an assumption, if one is broken."""
    found = []
    for each in inference.constraints:
        with contextlib.suppress(*[ArithmeticError] * bool(found)):
            if set(each.condition.symbols) <= set(binding) and not evaluate(each, binding):
                found.append(each)
    return max(found, key=lambda each: each.assumed, default=None)
