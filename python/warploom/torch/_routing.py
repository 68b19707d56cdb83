"""`warploom::route`, which sorts the choices of a mixture of experts into the rows of grouped products."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warploom import _native
from warploom._pytorch import FRAMEWORK, PLAIN
from warploom.torch._repeated import is_observed


class Routes(NamedTuple):
    """A slot is one choice of one token, and each gets a row. Those of no expert come last, in no group."""

    #: For each expert, the row at which its group ends.
    offs: Tensor
    #: For each row: its token, its slot, and its slot's share, which has no gradient.
    rows: Tensor
    slots: Tensor
    shares: Tensor


def route(choices: Tensor, shares: Tensor, experts: int) -> Routes:
    """The routes of `choices` among as many `experts`. `choices` and `shares` have a row for each token."""
    is_direct = not is_observed() and type(choices) in PLAIN and type(shares) in PLAIN
    return Routes(*(_run if is_direct else torch.ops.warploom.route)(choices, shares.detach(), experts))


def _run(choices: Tensor, shares: Tensor, experts: int) -> tuple[Tensor, ...]:
    return _native.route(FRAMEWORK, choices.contiguous(), shares.resolve_neg().contiguous(), experts)


def _empty(choices: Tensor, shares: Tensor, experts: int) -> tuple[Tensor, ...]:
    indices, count = partial(choices.new_empty, dtype=torch.int32), choices.numel()
    return indices([experts]), indices([count]), indices([count]), shares.new_empty([count])


_LIBRARY = torch.library.Library("warploom", "FRAGMENT")
_LIBRARY.define(
    "route(Tensor choices, Tensor shares, SymInt experts) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.impl("route", _run, "CompositeExplicitAutograd")
torch.library.register_fake("warploom::route", _empty, lib=_LIBRARY)
