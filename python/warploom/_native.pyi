from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from warploom._frameworks import Framework

__version__: str

_Array = TypeVar("_Array")
# activation, alpha, beta, epilogue, tf32, batch_invariant, constant_b, plan
Options: TypeAlias = tuple[str | None, float, float, str | None, bool, bool, bool, str | None]

def product(
    framework: Framework,
    a: _Array,
    b: Any,
    is_linear: bool,
    bias: Any,
    add: Any,
    operands: Mapping[str, Any] | None,
    out: _Array | None,
    out_dtype: str | None,
    options: Options,
) -> _Array: ...
def standard_name(dtype: str) -> str: ...
def output_type(a: str, b: str) -> str: ...
def activation_name(activation: str) -> str: ...
def is_gated(activation: str | None, epilogue: str | None) -> bool: ...
