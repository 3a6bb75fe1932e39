"""The ops of ai.onnx.ml. All have shapes, and those that are plain arithmetic also run."""

from collections.abc import Sequence

import numpy as np

from opwire_ops.declaration.value import Value
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.tensors import UNKNOWN, SequenceSpec
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import (
    ops,
)
from opwire_shapes.readers.onnx.registry import (
    ML,
    NONE,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


def _rows(ctx: Context, x: Spec) -> Dim:
    ctx.require(x.rank in (1, 2), "X must be [C] or [N, C]")
    return x.shape[0] if x.rank == 2 else 1


def _listed(node: Node, values: Sequence[float]) -> Value:
    return node.builder.constant(np.array(values, "float32"))


@rule("Binarizer", "Imputer", "Normalizer", "Scaler", domain=ML)
def same_shape(ctx: Context, x: Spec) -> Result:
    return x.shape


@lowering("Binarizer", domain=ML)
def lower_binarizer(node: Node, x: Tensor, *, threshold: float) -> Lowered:
    return x.astype("float64") > threshold


@lowering("Normalizer", domain=ML)
def lower_normalizer(node: Node, given: Tensor, *, norm: str) -> Lowered:
    x, rows = given.astype("float32"), {"axis": [-1], "keepdim": True}
    total = {
        "MAX": ops.max(x, **rows),
        "L1": ops.sum(ops.abs(x), **rows),
        "L2": ops.l2_norm(x, **rows),
    }[norm]
    return ops.where(ops.equal(total, 0), x, x / total)


@lowering("Scaler", domain=ML)
def lower_scaler(
    node: Node, x: Tensor, *, offset: Sequence[float], scale: Sequence[float]
) -> Lowered:
    return (x.astype("float32") - _listed(node, offset)) * _listed(node, scale)


@rule("ArrayFeatureExtractor", domain=ML)
def feature_extractor(ctx: Context, x: Spec, indices: Spec) -> Result:
    ctx.require(x.rank >= 1, "X must have an axis")
    return (*(x.shape[:-1] or [1]), indices.count)


@lowering("ArrayFeatureExtractor", domain=ML)
def lower_feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Lowered:
    rows = x if x.rank > 1 else x.reshape((1, *x.shape))
    return ops.take(rows, indices.reshape([indices.spec.count]), axis=-1)


@rule("CategoryMapper", domain=ML)
def category_mapper(ctx: Context, x: Spec) -> Result:
    return Spec.of(x.shape, "int64" if x.dtype == "string" else "string")


@rule("LabelEncoder", domain=ML)
def label_encoder(
    ctx: Context,
    x: Spec,
    *,
    values_tensor: Spec | None = None,
    values_int64s: Sequence[int] | None = None,
    values_strings: Sequence[bytes] | None = None,
    opset: int,
) -> Result:
    if opset == 1:
        return category_mapper(ctx, x)
    listed = "int64" if values_int64s else "string" if values_strings else "float32"
    return Spec.of(x.shape, values_tensor.dtype if values_tensor else listed)


@rule("OneHotEncoder", domain=ML)
def one_hot_encoder(
    ctx: Context, x: Spec, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[bytes] = ()
) -> Result:
    return (*x.shape, len(cats_int64s or cats_strings))


@rule("FeatureVectorizer", domain=ML)
def feature_vectorizer(ctx: Context, *inputs: Spec, inputdimensions: Sequence[int] = ()) -> Result:
    width = sum(inputdimensions)
    return inputs[0].shape[0] if inputs[0].rank > 1 else 1, width


@rule("DictVectorizer", domain=ML, ranked=NONE)
def dict_vectorizer(
    ctx: Context,
    x: Spec,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[bytes] = (),
) -> Result:
    return 1, len(int64_vocabulary or string_vocabulary)


@rule("CastMap", domain=ML, ranked=NONE)
def cast_map(ctx: Context, x: Spec, *, cast_to: str, map_form: str, max_map: int) -> Result:
    count = max_map if map_form == "SPARSE" else ctx.fresh("the number of keys")
    dtype = {"TO_STRING": "string", "TO_INT64": "int64"}.get(cast_to, "float32")
    return Spec.of((1, count), dtype)


@rule("ZipMap", domain=ML)
def zip_map(ctx: Context, x: Spec) -> Result:
    return SequenceSpec.holding(_rows(ctx, x), UNKNOWN)


@rule("LinearRegressor", "SVMRegressor", "TreeEnsemble", "TreeEnsembleRegressor", domain=ML)
def regressor(ctx: Context, x: Spec, *, targets: int = 1, n_targets: int = 0) -> Result:
    return _rows(ctx, x), n_targets or targets


@lowering("LinearRegressor", domain=ML)
def lower_linear_regressor(
    node: Node,
    x: Tensor,
    *,
    targets: int,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (0.0,),
) -> Lowered:
    weights = _listed(node, coefficients).reshape((targets, len(coefficients) // targets))
    rows = x.astype("float32").reshape((node.shape[0], x.shape[-1]))
    return ops.matmul(rows, weights, transpose_y=True) + _listed(node, intercepts)


@rule("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", domain=ML)
def classifier(
    ctx: Context,
    x: Spec,
    *,
    op: str,
    classlabels_ints: Sequence[int] = (),
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
    vectors_per_class: Sequence[int] = (),
    prob_a: Sequence[float] | None = None,
) -> Result:
    rows, count = _rows(ctx, x), len(classlabels_strings or classlabels_ints or classlabels_int64s)
    if op == "SVMClassifier" and any(vectors_per_class) and prob_a is None and count > 2:
        count = count * (count - 1) // 2  # A score for each pair of classes.
    return [Spec.of([rows], "string" if classlabels_strings else "int64"), (rows, count)]
