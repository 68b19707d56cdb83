"""The settings of a GGUF file that transformers would leave at its own defaults. Each is applied or refused.

Where a file is silent, the value is the one that llama.cpp derives.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

#: The keys that transformers reads, that the tensors' shapes confirm, or that have no bearing on the logits.
_PASSED = {
    *(
        "block_count",
        "context_length",
        "embedding_length",
        "feed_forward_length",
        "vocab_size",
        "expert_count",
    ),
    *("attention.head_count", "attention.head_count_kv", "attention.value_length", "shortconv.l_cache"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"),
    *("pooling_type", "rope.scaling.finetuned", "tensor_data_layout"),
    # llama.cpp and transformers both tell this from the tensors.
    "use_parallel_residual",
}
#: A config's attribute by its key in the file, for the sizes that the tensors' shapes confirm,
_SIZES = {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
#: and for the settings that nothing would.
_ATTRIBUTES = {
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_norm": "norm_topk_prob",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
#: The keys that change nothing if they are 1. Any other changes nothing if it is 0.
_FACTORS = {
    *(
        "embedding_scale",
        "logit_scale",
        "residual_scale",
        "rope.scaling.attn_factor",
        "rope.scaling.yarn_ext_factor",
    ),
    *("expert_weights_scale", "expert_group_count", "expert_group_used_count"),
}
#: What a `model_type` computes whatever its config says. The gating function 1 is softmax.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "bloom": {"attention.max_alibi_bias": 8},
    "qwen2_moe": {"expert_gating_func": 1},
    "qwen3_moe": {"expert_gating_func": 1},
}
_EPSILONS = ("rms_norm_eps", "norm_eps", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon")
#: The values of `model_type` that can rotate a part of each head.
_PARTLY_ROTATED = ("nemotron", "phi3", "stablelm")
#: The layers of each Gemma of 27B. That size alone scales its scores by a head's share of the hidden size.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def apply(config: Any, settings: dict[str, Any], divisors: Tensor | None) -> None:
    """Completes `config`, which is transformers' reading of a file.

    `settings` are the file's, without the architecture's name. `divisors` are those of its rotary frequencies.
    """
    # Each step takes out the keys that it has applied.
    unread = {key: value for key, value in settings.items() if key not in _PASSED}
    for key, attribute in _SIZES.items():
        if key in unread:
            setattr(config, attribute, unread.pop(key))
    for key, attribute in _ATTRIBUTES.items():
        if key in unread and _declares(config, attribute):
            value = unread.pop(key)
            setattr(config, attribute, None if key.endswith("softcapping") and not value else value)
    _set_epsilon(config, unread)
    if hasattr(config, "num_attention_heads"):
        _set_heads(config, unread)
        _set_windows(config, unread)
        if _declares(config, "rope_parameters"):
            _set_rotation(config, unread)
            _scale_rotation(config, unread, divisors)
            divisors = None

    built_in = {"attention.causal": True} | _BUILT_IN.get(config.model_type, {})
    for key, value in unread.items():
        if value not in ([built_in[key]] if key in built_in else [0, 1] if key in _FACTORS else [0]):
            raise _refusal(f"{key} of {value!r:.200}")
    if divisors is not None:
        raise _refusal("scaling of rotary positions")


def _refusal(setting: str) -> NotImplementedError:
    return NotImplementedError(f"the file's {setting} is not read; give the model's config=")


def _declares(config: Any, attribute: str) -> bool:
    """Whether a model reads this `attribute` of `config`. A config also keeps any other that it is given."""
    return hasattr(type(config), attribute)


def _set_epsilon(config: Any, unread: dict[str, Any]) -> None:
    # The converter writes both keys if the original config has both, though a model has one kind of norm.
    of_rms, of_layer = (
        unread.pop(f"attention.layer_norm_{name}", None) for name in ("rms_epsilon", "epsilon")
    )
    epsilon = (of_rms or of_layer) if _declares(config, "rms_norm_eps") else (of_layer or of_rms)
    for attribute in _EPSILONS:
        if epsilon and _declares(config, attribute):
            setattr(config, attribute, epsilon)


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _set_heads(config: Any, unread: dict[str, Any]) -> None:
    if (size := unread.pop("attention.key_length", None)) and size != _head_size(config):
        config.head_dim = size
    if layers := _GEMMA_27B_LAYERS.get(config.model_type):
        share = config.hidden_size // config.num_attention_heads
        config.query_pre_attn_scalar = share if config.num_hidden_layers == layers else config.head_dim


def _set_windows(config: Any, unread: dict[str, Any]) -> None:
    """Says which layers attend within a sliding window, and how wide that is."""
    # With this switch, a config names the layers in a way that no file does.
    if not _declares(config, "sliding_window") or _declares(config, "use_sliding_window"):
        return
    window = unread.pop(
        "attention.sliding_window", config.sliding_window if config.model_type == "gemma2" else 0
    )
    if not _declares(config, "layer_types"):
        config.sliding_window = window or None
        return
    config.sliding_window, layers = window or config.sliding_window, range(config.num_hidden_layers)
    # This is a flag for each layer, or the period of those that attend to everything.
    slides = unread.pop(
        "attention.sliding_window_pattern", [x == "sliding_attention" for x in config.layer_types]
    )
    if isinstance(slides, int):
        slides = [slides == 0 or (layer + 1) % slides != 0 for layer in layers]
    config.layer_types = ["sliding_attention" if window and each else "full_attention" for each in slides]


def _rotation(config: Any, layer_type: str = "full_attention") -> Any:
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def _set_rotation(config: Any, unread: dict[str, Any]) -> None:
    rope, sliding = _rotation(config), _rotation(config, "sliding_attention")
    rope["rope_theta"] = float(unread.pop("rope.freq_base", rope["rope_theta"]))
    if sliding is not rope or unread.get("rope.freq_base_swa") == rope["rope_theta"]:
        sliding["rope_theta"] = float(unread.pop("rope.freq_base_swa", sliding["rope_theta"]))
    size = _head_size(config)
    rotated = unread.pop("rope.dimension_count", size)
    if config.model_type in _PARTLY_ROTATED:
        # transformers rounds the product down.
        share = rotated / size
        share = share if int(size * share) == rotated else math.nextafter(share, 1)
        rope["partial_rotary_factor"] = config.partial_rotary_factor = share
    elif rotated != size:
        raise _refusal(f"rope.dimension_count of {rotated}, in heads of {size},")


def _scale_rotation(config: Any, unread: dict[str, Any], divisors: Tensor | None) -> None:
    """Gives `config` the stretching of rotary positions that its file has."""
    factor = float(unread.pop("rope.scaling.factor", unread.pop("rope.scale_linear", None)) or 1)
    kind = unread.pop("rope.scaling.type", "linear")
    kind = "none" if kind in ("linear", "yarn") and factor == 1 else kind
    original = unread.pop("rope.scaling.original_context_length", config.max_position_embeddings)
    betas = {name: unread.pop(f"rope.scaling.yarn_{name}", None) for name in ("beta_fast", "beta_slow")}
    if kind == "none" and divisors is None:
        return
    rope = _rotation(config)
    if rope["rope_type"] == "default" and kind in ("linear", "yarn") and divisors is None:
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            rope["original_max_position_embeddings"] = original
            rope |= {name: beta for name, beta in betas.items() if beta}
        return
    if rope is config.rope_parameters and kind == "none" and divisors is not None:
        # Llama 3's differ only in their factor.
        rope |= {
            "rope_type": "llama3",
            "factor": float(divisors.max()),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
        rope["original_max_position_embeddings"] = 8192
        plain = rope["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        if scaled.shape == plain.shape and torch.allclose(scaled * divisors, plain.cpu(), rtol=1e-4, atol=0):
            return
    raise _refusal("scaling of rotary positions")
