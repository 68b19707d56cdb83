from collections.abc import Mapping
from typing import Any, TypeAlias

from warploom._frameworks import Framework

__version__: str

# activation, alpha, beta, epilogue, tf32, batch_invariant, constant_b, plan
Options: TypeAlias = tuple[str | None, float, float, str | None, bool, bool, bool, str | None]

def product(
    framework: Framework,
    a: Any,
    b: Any,
    is_linear: bool,
    bias: Any,
    add: Any,
    operands: Mapping[str, Any] | None,
    out: Any,
    out_dtype: str | None,
    options: Options,
) -> Any: ...
def standard_name(dtype: str) -> str: ...
def output_type(a: str, b: str) -> str: ...
def activation_name(activation: str) -> str: ...
def is_gated(activation: str) -> bool: ...
def scatters(epilogue: str) -> bool: ...
def sample_results(
    a: str, b: str, epilogue: str, operands: Mapping[str, str | float]
) -> list[tuple[str, list[int]]]: ...
