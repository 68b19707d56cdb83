"""`torch.nn.MultiheadAttention` and `TransformerEncoderLayer`, whose stock code reads its weights itself.

Warploom takes the projections, and PyTorch the attention between them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warploom.torch import _stock
from warploom.torch._modules.base import (
    ORDINARY,
    Accelerated,
    Multiplier,
    have_one_type,
    is_activation,
    is_served,
    needs_stock_operators,
    product_or_none,
)


class Attention(Multiplier):
    _warploom_parameters = 8

    def _warploom_forward(
        self: Any,
        query: Any,
        key: Any,
        value: Any,
        padding: Any,
        need_weights: bool,
        mask: Any,
        average_weights: bool,
        is_causal: bool,
    ) -> tuple[Tensor, Tensor | None] | None:
        if (is_causal and mask is None) or not self._warploom_takes(query, key, value):
            return None
        projected = self._warploom_projected(query, key, value)
        if projected is None:
            return None
        # As [batch, head, token, channel].
        q, k, v = (
            self._warploom_batch_first(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            for x in projected
        )
        (batch, heads, queries, channels), keys = q.shape, k.shape[2]
        padded = (batch, keys) if query.ndim == 3 else (keys,)
        if (
            k.shape != v.shape
            or k.shape[0] != batch
            or not _is_mask(padding, padded, padded)
            or not _is_mask(mask, (queries, keys), (batch * heads, queries, keys))
        ):
            return None

        is_causal = is_causal and padding is None and not need_weights
        bias = None if mask is None or is_causal else _additive(mask, q.dtype)
        bias = bias if bias is None or bias.ndim == 2 else bias.unflatten(0, (batch, heads))
        if padding is not None:
            padding = _additive(padding, q.dtype).reshape(batch, 1, 1, keys)
            bias = padding if bias is None else bias + padding
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * channels**-0.5) @ k.transpose(-1, -2)
            weights = F.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_weights else weights
            weights = weights if query.ndim == 3 else weights[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)

        mixed = mixed.transpose(1, 2)
        mixed = mixed[0] if query.ndim == 2 else mixed if self.batch_first else mixed.transpose(0, 1)
        y = self._warploom_linear(mixed.flatten(-2), self.out_proj.weight, self.out_proj.bias)
        return None if y is None else (y, weights)

    def _warploom_takes(self: Any, query: Any, key: Any, value: Any) -> bool:
        return (
            not needs_stock_operators()
            and all(is_activation(x) and x.ndim == query.ndim for x in (query, key, value))
            and query.ndim in (2, 3)
            and self.bias_k is None
            and self.bias_v is None
            and not self.add_zero_attn
            and _stock.is_unpatched(nn.MultiheadAttention)
            and not _stock.has_node_hook(self)
            and "parametrizations" not in self._modules
            and "parametrizations" not in self.out_proj._modules
        )

    def _warploom_projected(self: Any, query: Tensor, key: Tensor, value: Tensor) -> Any:
        """The queries, keys and values, by one product for each distinct input; or `None`."""
        weight, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        if not self._qkv_same_embed_dim:
            inputs, widths = [query, key, value], [width] * 3
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            inputs = (
                [query, key, value] if key is not value else [query, key] if query is not key else [query]
            )
            widths = [width] * (len(inputs) - 1) + [width * (4 - len(inputs))]
            weights = [weight] if len(inputs) == 1 else weight.split(widths)
        biases = [bias] * len(inputs) if bias is None or len(inputs) == 1 else bias.split(widths)
        results = [self._warploom_linear(*each) for each in zip(inputs, weights, biases)]  # noqa: B905
        return (
            None
            if any(y is None for y in results)
            else [part for y in results for part in y.split(width, -1)]
        )

    def _warploom_linear(self, x: Tensor, weight: Any, bias: Any) -> Tensor | None:
        is_plain = is_served(weight, ORDINARY) and (bias is None or is_served(bias, ORDINARY))
        if not is_plain or not have_one_type(x, weight, bias):
            return None
        return product_or_none(self._warploom_request_of(x, weight, bias, True))

    def _warploom_batch_first(self, x: Tensor) -> Tensor:
        return x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)


def _is_mask(mask: Any, shape: tuple[int, ...], other_shape: tuple[int, ...]) -> bool:
    """Whether `mask` is absent, or holds booleans or floats in one of the two shapes."""
    if mask is None:
        return True
    is_plain = type(mask) in ORDINARY and (mask.dtype == torch.bool or mask.is_floating_point())
    return is_plain and mask.shape == (shape if mask.ndim == len(shape) else other_shape)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What `mask` adds to the scores. A true element hides its key."""
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)


class EncoderLayer(Accelerated):
    """Always calls its children. In inference the stock layer would bypass them."""

    _warploom_parameters = 4

    def _warploom_forward(self: Any, x: Any, mask: Any, padding: Any, is_causal: bool) -> Tensor | None:
        if (
            not is_activation(x)
            or (is_causal and mask is None)
            or not _stock.is_unpatched(nn.TransformerEncoderLayer)
        ):
            return None
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), mask, padding, is_causal=is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(x + self._sa_block(x, mask, padding, is_causal=is_causal))
        return self.norm2(x + self._ff_block(x))
