"""The API that shape rules use. The same rule serves ints and symbols."""

from collections.abc import Iterable, Mapping, Sequence

from opwire_ops import dtypes
from opwire_ops.declaration.constraint_set import ConstraintSet
from opwire_ops.dtypes import Scalar
from opwire_ops.errors import BadAxis, CannotInfer, InvalidArgument, ShapeError, quote
from opwire_ops.spec import Spec, format_dims
from opwire_ops.symbolic import Condition, Dim, Expr, any_of, at_least, compatible, equal


class ShapeContext:
    """The checks for one call. A false condition raises, and an undecided one becomes a constraint.

    A `requirement` reads "x must ...", so that it serves as the error and as a constraint's
    reason. Errors go on to list the inputs, and then the `remedy`.
    """

    def __init__(self, node: str, inputs: Mapping[str, Spec], constraints: ConstraintSet) -> None:
        self._node, self._inputs, self._constraints = node, inputs, constraints

    def _message(self, requirement: str, remedy: str) -> str:
        inputs = ", ".join(f"{name} {spec}" for name, spec in self._inputs.items())
        return f"{requirement}{f'; got {inputs}' if inputs else ''}. {remedy}".rstrip()

    def require(
        self, condition: Condition, requirement: str, remedy: str = "", sizes: tuple[Dim, ...] = ()
    ) -> None:
        """Require a condition on the inputs' shapes. `sizes` are the ones at fault if it fails."""
        if condition is True:
            return
        if not self._constraints.admit(condition, self._node, requirement):
            error = ShapeError(self._message(requirement, remedy))
            error.sizes = sizes
            raise error

    def require_attr(self, holds: bool, requirement: str, value: object) -> None:
        """Require a condition on an attribute alone."""
        if not holds:
            shown = list(value) if isinstance(value, tuple) else value
            raise InvalidArgument(f"{requirement}, not {quote(shown)}.", "BAD_ATTRIBUTE")

    def require_fit(self, values: Iterable[Scalar | Expr], dtype: str, name: str) -> None:
        for value in values:
            fits = isinstance(value, Expr) or dtypes.fits(value, dtype)
            self.require_attr(fits, f"{name} must fit {dtype}", value)

    def equal(self, a: Dim, b: Dim, requirement: str, remedy: str = "") -> Dim:
        """Require two sizes to be equal, and return one of them, preferring an int."""
        self.require(equal(a, b), requirement, remedy, (a, b))
        return b if isinstance(b, int) else a

    def same_shape(
        self, a: Sequence[Dim], b: Sequence[Dim], requirement: str, remedy: str = ""
    ) -> tuple[Dim, ...]:
        self.require(len(a) == len(b), requirement, remedy)
        return tuple(self.equal(x, y, requirement, remedy) for x, y in zip(a, b))

    def broadcast(self, *specs: Spec) -> tuple[Dim, ...]:
        """The shape that `specs` broadcast to."""
        result: list[Dim] = []
        for axis in range(-max(spec.rank for spec in specs), 0):
            size: Dim = 1
            # Ints go first, since they settle the result.
            column = [spec.shape[axis] for spec in specs if spec.rank >= -axis]
            for dim in sorted(column, key=lambda dim: not isinstance(dim, int)):
                if dim == 1 or dim == size:
                    continue
                if size == 1:
                    size = dim
                    continue
                self.require(
                    compatible(size, dim),
                    f"sizes {size} and {dim} on axis {axis} must broadcast",
                    "Make them equal, or one of them 1.",
                    (size, dim),
                )
                size = self._constraints.broadcast(size, dim, self._node)
            result.append(size)
        return tuple(result)

    def stretch(self, dims: Sequence[Dim], target: Sequence[Dim], name: str) -> None:
        """Require that `dims` broadcast one way, to `target`."""
        requirement = f"{name} must stretch to {format_dims(target)}"
        self.require(len(dims) <= len(target), requirement, "It must not have more dims.")
        for dim, size in zip(reversed(dims), reversed(target)):
            self.require(
                dim == size or any_of(equal(dim, 1), equal(dim, size)),
                requirement,
                "Counting from the last, each dim must be 1 or equal its partner.",
                (dim, size),
            )

    def axis(self, axis: int, rank: int, name: str = "axis") -> int:
        """`axis`, checked and made non-negative."""
        if not -rank <= axis < rank:
            remedy = "" if rank else "A rank-0 tensor has no axes."
            requirement = f"{name} must be in [{-rank}, {rank}), not {axis}"
            raise BadAxis(self._message(requirement, remedy))
        return axis % rank

    def axes(self, axes: Sequence[int], rank: int, name: str = "axes") -> tuple[int, ...]:
        resolved = tuple(self.axis(axis, rank, f"each of {name}") for axis in axes)
        self.require_attr(len(set(resolved)) == len(axes), f"{name} must name an axis once", axes)
        return resolved

    def fresh(self, origin: str, lower: Dim = 0, upper: Dim | None = None) -> Dim:
        """A new symbol for a size that depends on the inputs' contents."""
        if isinstance(upper, int):
            upper = min(upper, dtypes.INT64_MAX)
        return self._constraints.fresh(lower, upper, origin, self._node)

    def count_true(self, mask: int, total: Dim, origin: str) -> Dim:
        """How many of `total` elements are chosen by the input at position `mask`."""
        if isinstance(total, int):
            total = min(total, dtypes.INT64_MAX)
        return self._constraints.count_true(mask, total, origin, self._node)

    def quotient(self, a: Dim, b: Dim) -> Dim:
        """``a // b``, with common factors cancelled."""
        return self._constraints.quotient(a, b)

    def sizes(self, dims: Sequence[Dim], name: str = "shape") -> tuple[Dim, ...]:
        """An attribute's entries as dims, each required to be non-negative."""
        for dim in dims:
            self.require(at_least(dim, 0), f"the size {dim} in {name} must not be negative")
        return tuple(dims)

    def decide(self, condition: Condition, question: str) -> bool:
        """Whether `condition` holds. Raises if undecided, since an output's rank depends on it."""
        if isinstance(condition, bool):
            return condition
        if (verdict := self._constraints.facts.decide(condition)) is None:
            raise CannotInfer(f"the rank of the result depends on whether {question}.")
        return verdict

    def size_from(self, tensor: Spec, name: str) -> Dim:
        """The size that a size tensor holds."""
        requirement = f"{name} must have shape [] or [1]"
        self.require(tensor.rank <= 1, requirement)
        self.equal(tensor.count, 1, requirement)
        if tensor.values is None:
            return self.fresh(f"the value of {name}")
        self.require(at_least(tensor.values[0], 0), f"{name} must not be negative")
        return tensor.values[0]

    def constant(self, dim: Dim, what: str) -> int:
        """`dim` as an int. Raises if symbolic, since the outputs' number or rank depends on it."""
        known = self._constraints.facts.resolve(dim)
        if not isinstance(known, int):
            raise CannotInfer(f"{what} is {dim}, which is not a constant. Give that dim a size.")
        return known
