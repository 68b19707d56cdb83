"""An embedding whose table is quantised, as that of a GGUF file is. Only the rows that are looked up are decoded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warploom.torch._modules.base import needs_stock_operators
from warploom.torch._modules.weights import QuantizedWeights, weight_property


class _Lookup(nn.Embedding):
    """Takes the place of `nn.Embedding` among a class's bases, so that a subclass's `super().forward` ends here."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if needs_stock_operators() or self.max_norm is not None:
            return super().forward(input)
        table = self._warploom_quantized("weight")
        # Looking up their own numbers refuses indices of the wrong type or range as the stock layer does.
        numbers = torch.arange(self.num_embeddings, dtype=torch.int32, device=table.data.device)
        rows = F.embedding(input, numbers[:, None]).squeeze(-1)
        return torch.ops.warploom.dequantize_rows(table.data, table.description, self._warploom_dtype, rows)


class QuantizedEmbedding(QuantizedWeights):
    weight = weight_property("weight")

    @classmethod
    def _warploom_bases(cls, base: type) -> tuple[type, ...]:
        return (cls, _Lookup) if base is nn.Embedding else (cls, base, _Lookup)
