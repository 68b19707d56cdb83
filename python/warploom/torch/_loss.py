"""A linear layer and the cross-entropy of its logits, of which only some rows exist at a time.

A row's target logit is computed apart, and `others` is the `logsumexp` of the rest. With `margin = others - picked`, the
loss is `softplus(margin)` and the target's probability is `sigmoid(-margin)`. Neither cancels, however sure the model is.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.torch import _loss_operators  # noqa: F401
from warploom.torch._autocast import narrowed
from warploom.torch._gradients import accumulator_type

_REDUCTIONS = ("mean", "sum", "none")
#: f32 holds the number of each.
MOST_CLASSES = 2**24
_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Computes `F.cross_entropy(F.linear(x, weight, bias).float(), target)` without ever holding all of the logits.

    Its memory does not grow with the number of tokens times the vocabulary, and it does not overflow for any logits
    that are finite in float32. The result is float32, or float64 for float64.

    Args:
        x: [..., K].
        weight: [V, K], of the type of `x`.
        target: [...] of int64: each row's class, or `ignore_index`.
        bias: [V].
        ignore_index: A target whose row has no loss, and does not count in the mean.
        reduction: `mean`, `sum` or `none`, which gives a loss for each target.

    Raises:
        TypeError: An argument is no tensor, or is of another type.
        ValueError: The shapes or the devices do not fit, or the reduction is unknown.
    """
    for name, tensor in [
        ("x", x),
        ("weight", weight),
        ("target", target),
        ("bias", x if bias is None else bias),
    ]:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
    x, weight = narrowed(x), narrowed(weight)
    if x.dtype not in _TYPES or weight.dtype != x.dtype:
        raise TypeError(f"x is {x.dtype} and weight is {weight.dtype}, but they must have one floating type")
    if target.dtype != torch.int64:
        raise TypeError(f"target is {target.dtype}, but must hold classes as torch.int64")
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or target.shape != x.shape[:-1]:
        shapes = f"x is {list(x.shape)}, weight {list(weight.shape)} and target {list(target.shape)}"
        raise ValueError(f"{shapes}, but they must be [..., K], [V, K] and [...]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {list(bias.shape)}, but weight has {weight.shape[0]} classes")
    if not 0 < weight.shape[0] <= MOST_CLASSES:
        raise ValueError(f"weight has {weight.shape[0]} classes, but must have from 1 to {MOST_CLASSES}")
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be mean, sum or none")
    rows = x.reshape(target.numel(), x.shape[-1])
    loss = torch.ops.warploom.linear_cross_entropy(
        rows, weight, target.flatten(), bias, ignore_index, reduction
    )
    return loss.view(target.shape) if reduction == "none" else loss


def is_faster_than_stock(dtype: torch.dtype, reduction: str, needs_gradients: bool) -> bool:
    """Whether the loss takes no more products than PyTorch's, for a layer of `dtype`."""
    return dtype in _TYPES and (not needs_gradients or _has_early_gradients(dtype, reduction))


def _has_early_gradients(dtype: torch.dtype, reduction: str) -> bool:
    """Whether the gradients can be made with the loss, from exponentials that are not yet normalised.

    That needs one upstream gradient for all rows, and a type with f32's range. In f32 itself, the rows' unequal scales
    would cost accuracy that the type promises.
    """
    return dtype == torch.bfloat16 and reduction != "none"


def _composite(
    x: Tensor, weight: Tensor, target: Tensor, bias: Any, ignore_index: int, reduction: str
) -> Tensor:
    """`warploom::linear_cross_entropy`. A compiler sees through it, and fuses the work on single rows."""
    is_counted = target != ignore_index
    classes = target.where(is_counted, 0)
    dtype = accumulator_type(x.dtype)
    picked = (x.detach().to(dtype) * F.embedding(classes, weight.detach()).to(dtype)).sum(1)
    picked = picked if bias is None else picked + bias.detach()[classes].to(dtype)
    # So sure a row has no gradient.
    picked = picked.where(is_counted, torch.inf)
    arguments = x, weight, bias, classes.to(dtype), picked, is_counted
    is_recorded = torch.is_grad_enabled() and any(getattr(y, "requires_grad", False) for y in arguments)
    if is_recorded and _has_early_gradients(x.dtype, reduction):
        # The mean of no rows sends an infinite gradient back, which must reach none.
        total = _Early.apply(*arguments).where(is_counted.any(), 0)
    else:
        losses = _Recomputed.apply(*arguments)
        total = losses if reduction == "none" else losses.sum()
    return total / is_counted.sum() if reduction == "mean" else total


def _losses(margins: Tensor, is_counted: Tensor) -> Tensor:
    return -F.logsigmoid(-margins).where(is_counted, -0.0)


def _needs(ctx: Any) -> list[bool]:
    return [*ctx.needs_input_grad[:3]]


def _needed(gradients: list[Tensor], ctx: Any) -> list[Tensor | None]:
    return [each if is_needed else None for each, is_needed in zip(gradients, _needs(ctx), strict=True)]


class _Early(torch.autograd.Function):
    """The sum of the losses, in three products. Only the last chunk's gradients wait for the backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, bias, classes, picked, is_counted = arguments
        margins, *saved = torch.ops.warploom.loss_early(x, weight, bias, classes, picked, _needs(ctx))
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, *saved)
        ctx.bias_type = None if bias is None else bias.dtype
        return _losses(margins, is_counted).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, slopes, scale, of_x, of_weight, of_bias = ctx.saved_tensors
        needs, last, dtype = _needs(ctx), torch.ops.warploom.loss_last, weight.dtype
        grad_x = grad_weight = grad_bias = None
        # Each gradient is an operator of its own, so that a compiler frees `x` before it makes room for that one's.
        if needs[1]:
            scaled = (x[x.shape[0] - slopes.shape[0] :] * scale).to(dtype)
            grad_weight = last(slopes.T, scaled, of_weight, grad, dtype)
        if needs[2]:
            grad_bias = last(scale[:, 0].to(dtype), slopes, of_bias, grad, ctx.bias_type)
        if needs[0]:
            grad_x = torch.ops.warploom.loss_last_of_input(weight, slopes, scale, of_x, grad)
        return grad_x, grad_weight, grad_bias, None, None, None


class _Recomputed(torch.autograd.Function):
    """Each row's loss, from a product that stores nothing. The backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *given, picked, is_counted = arguments
        others = torch.ops.warploom.loss_others(*given)
        ctx.save_for_backward(*given, picked, others)
        return _losses(others - picked, is_counted)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *given, picked, others = ctx.saved_tensors
        missed = (others - picked).sigmoid() * grad.where(picked != torch.inf, 0)
        gradients = torch.ops.warploom.loss_gradients(*given, others, missed, _needs(ctx))
        return *_needed(gradients, ctx), None, None, None


_LIBRARY = torch.library.Library("warploom", "FRAGMENT")
_LIBRARY.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias, int ignore_index, str reduction) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_LIBRARY.impl("linear_cross_entropy", _composite, "CompositeImplicitAutograd")
