"""Ops on strings and tokens. They have shapes, but do not run."""

from collections.abc import Sequence

from opwire_ops.spec import Spec
from opwire_ops.symbolic import at_least
from opwire_shapes.contents.context import Context
from opwire_shapes.readers.onnx.registry import Result, rule


@rule("StringSplit")
def string_split(ctx: Context, x: Spec) -> Result:
    return [(*x.shape, ctx.fresh("the most pieces in a string")), x.shape]


@rule("StringNormalizer")
def string_normalizer(ctx: Context, x: Spec, *, stopwords: Sequence[bytes] = ()) -> Result:
    ctx.require(x.rank in (1, 2), "X must be [C] or [1, C]")
    if not stopwords and ctx.proves(at_least(x.shape[-1], 1)):
        return x.shape
    return (*x.shape[:-1], ctx.fresh("the number of strings kept", upper=x.shape[-1] + 1))


@rule("TfIdfVectorizer")
def tf_idf(ctx: Context, x: Spec, *, ngram_indexes: Sequence[int]) -> Result:
    ctx.require(x.rank in (1, 2), "X must be [C] or [N, C]")
    return (*x.shape[:-1], max(ngram_indexes, default=-1) + 1)
