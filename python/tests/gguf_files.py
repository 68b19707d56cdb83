"""Writes a model of transformers as a GGUF file, as llama.cpp's converter would."""

import json
import re

import gguf
import torch

ARCHITECTURES = {
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "mixtral": "llama",
}


def write_gguf(model, path, kind, *, tokenizer=None, metadata=None, tensors=None, **keywords):
    """Stores the matrices as `kind`. `metadata` and `tensors` are added, and `keywords` go to the writer."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **keywords)
    for key, value in (
        {key: x for key, x in _sizes(config).items() if x is not None} | (metadata or {})
    ).items():
        kind_of_value = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"{architecture}.{key}", value, kind_of_value)
    writer.add_tokenizer_model("gpt2")
    if tokenizer is None:
        writer.add_token_list([str(token) for token in range(config.vocab_size)])
    else:
        writer.add_token_list(tokenizer.convert_ids_to_tokens([*range(config.vocab_size)]))
        writer.add_token_merges(
            [*map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])]
        )

    for name, tensor in (dict(_tensors(model, architecture)) | (tensors or {})).items():
        is_matrix = tensor.ndim > 1 and "gate_inp" not in name and "position" not in name
        stored = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.float().contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _sizes(config):
    rope = getattr(config, "rope_parameters", None) or {}
    names = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "rope.dimension_count": "head_dim",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    sizes = {key: getattr(config, name, None) for key, name in names.items()}
    return sizes | {"rope.freq_base": float(rope["rope_theta"]) if "rope_theta" in rope else None}


def _tensors(model, architecture):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        tensor, block = parameter.detach(), "blk." + "".join(key.split(".")[2:3])
        if key.endswith("experts.gate_up_proj"):
            yield from zip(
                [f"{block}.ffn_{half}_exps.weight" for half in ("gate", "up")],
                tensor.chunk(2, 1),
                strict=True,
            )
        elif key.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", tensor
        else:
            short = key.removeprefix("transformer.") if architecture == "bloom" else key
            name = names.get_name(short, try_suffixes=(".weight", ".bias"))
            if architecture in ("llama", "granite", "olmo", "smollm3") and re.search(r"attn_[qk]\.", name):
                # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
                tensor = (
                    tensor.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
                )
            elif architecture == "gpt2" and ".c_" in key:
                tensor = tensor.t()
            elif architecture.startswith(("gemma", "nemotron")) and key.endswith("norm.weight"):
                tensor = torch.add(tensor, 1)
            elif architecture == "bloom" and "attn_qkv" in name:
                tensor = tensor.unflatten(0, (model.config.n_head, 3, -1)).transpose(0, 1).flatten(0, 2)
            elif key.endswith("A_log"):
                tensor = -tensor.exp()
            elif "conv" in name or "gate_inp_shexp" in name:
                tensor = tensor.squeeze()
            yield name, tensor
