"""One call's arguments, as every public product hands them on."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Request(NamedTuple):
    """The native module reads the fields in this order.

    Those without a default are always given by position, so that no user's keyword can reach them.
    """

    #: Whether a plain `b` and `up` are [N, K].
    is_linear: bool
    a: Any
    b: Any
    scale_a: Any
    scale_b: Any
    offs: Any
    bias: Any = None
    add: Any = None
    up: Any = None
    rows: Any = None
    interleaved: bool = False
    activation: str | None = None
    alpha: float = 1.0
    beta: float = 1.0
    epilogue: str | None = None
    operands: Mapping[str, Any] | None = None
    out: Any = None
    out_dtype: Any = None
    tf32: bool = False
    batch_invariant: bool = False
    plan: str | None = None
    constant_weight: bool = False

    def is_basic(self) -> bool:
        """Whether it asks for no more than `activation(alpha * a @ b + beta * add + bias)`."""
        return (
            self.up is None
            and self.rows is None
            and self.scale_a is None
            and self.offs is None
            and self.epilogue is None
            and not self.operands
            and not self.interleaved
        )

    def outputs(self) -> tuple[Any, ...]:
        """The arrays of `out`."""
        return () if self.out is None else self.out if isinstance(self.out, tuple) else (self.out,)


#: The fields that each hold an array that is read, or `None`.
INPUTS = slice(Request._fields.index("a"), Request._fields.index("rows") + 1)
