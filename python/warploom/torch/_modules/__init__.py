"""The subclasses that `accelerate` gives to a model's modules, whose `forward` calls Warploom.

The modules stay the same objects, so their parameters, ties, hooks and `isinstance` are untouched. Each call first
asks whether Warploom would compute what the stock `forward` does, and runs that one if not. A pickled model holds
the names of `_blank`, of the mixins and of their settings.
"""

from warploom.torch._modules.attention import Attention, EncoderLayer
from warploom.torch._modules.base import SERVED, _blank, is_served, original, subclass
from warploom.torch._modules.embedding import QuantizedEmbedding
from warploom.torch._modules.experts import Experts, QuantizedExperts, has_experts_interface
from warploom.torch._modules.linear import Linear, QuantizedLinear, is_conv1d
from warploom.torch._modules.lora import Lora, is_lora
from warploom.torch._modules.mlp import Mlp, can_fuse, convert_mlp
from warploom.torch._modules.weights import QuantizedWeights, accept_quantized_entries, held, hold

__all__ = [
    "SERVED",
    "Attention",
    "EncoderLayer",
    "Experts",
    "Linear",
    "Lora",
    "Mlp",
    "QuantizedEmbedding",
    "QuantizedExperts",
    "QuantizedLinear",
    "QuantizedWeights",
    "_blank",
    "accept_quantized_entries",
    "can_fuse",
    "convert_mlp",
    "has_experts_interface",
    "held",
    "hold",
    "is_conv1d",
    "is_lora",
    "is_served",
    "original",
    "subclass",
]
