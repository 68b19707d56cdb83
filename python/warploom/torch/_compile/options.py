"""The `mode` and `options` of `torch.compile`: Inductor's, and the back end's own."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from warploom.torch._compile import inductor

_PREFIX = "warploom."
#: Inductor's options under which its generated code is no Python that could call Warploom.
_UNSUPPORTED = ("cpp_wrapper", "fx_wrapper")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The back end's own options, which are spelt `warploom.NAME`."""

    #: Prints what became of each product.
    explain: bool = False
    #: Times both sides of every product, also where Warploom's lead has been measured.
    race: bool = False
    #: Rewrites the work round the products. Without it, each is only multiplied by Warploom.
    fuse: bool = True


def read_options(mode: str | None, options: Mapping[str, Any] | None) -> tuple[Settings, dict[str, Any]]:
    """The back end's settings, and the options to change in Inductor."""
    if (mode or "default") not in inductor.modes():
        raise ValueError(f"torch.compile has no mode {mode!r}; it has {', '.join(inductor.modes())}")
    given = {str(key).replace("-", "_"): x for key, x in (options or {}).items()}
    ours = {_PREFIX + field.name: field.default for field in dataclasses.fields(Settings)}
    current = inductor.current_options() | ours
    for key, x in given.items():
        if key not in current:
            raise ValueError(
                f"neither Warploom nor Inductor has the option {key!r}{_suggestion(key, current)}"
            )
        if key in ours and not isinstance(x, bool):
            raise TypeError(f"the option {key} is {x!r}, but must be True or False")
    own = {key.removeprefix(_PREFIX): given.pop(key) for key in ours if key in given}
    # Padding would copy weights to suit cuBLAS, and time it to decide.
    theirs = {"shape_padding": False, **inductor.mode_options(mode), **given}
    for key in _UNSUPPORTED:
        if (current | theirs).get(key):
            raise NotImplementedError(
                f"the code that Inductor writes under {key} cannot call Warploom; turn it off"
            )
    # An epilogue leaves out the roundings between operators, which this asks for.
    if (current | theirs).get("emulate_precision_casts"):
        own["fuse"] = False
    return Settings(**own), theirs


def _suggestion(key: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(key, known, 1) or difflib.get_close_matches(_PREFIX + key, known, 1)
    return f"; did you mean {near[0]!r}?" if near else ""
