"""`from_pretrained` on GGUF files."""

import pytest
import torch
import transformers
from gguf_files import write_gguf
from test_pretrained import TOKENS, expect_round_trip, logits
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from warploom.torch import accelerate, from_pretrained
from warploom.torch._loading import gguf

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
CONFIGS = {
    "llama": lambda **more: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, **more),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(**SIZES, query_pre_attn_scalar=16),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **EXPERTS),
}


def exact_model(family, **more):
    """A model whose matrices every format here holds exactly: sixteenths, of which each run of 32 has the extremes."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[family](**more)).eval()
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, std=0.3)
        if parameter.ndim > 1:
            rows = parameter.data.t() if ".c_" in name else parameter.data
            rows.copy_(torch.randint_like(rows, -7, 8) / 16)[..., ::32] = -0.5
    return model


@pytest.mark.parametrize("kind", ["Q4_0", "F16"])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_file_gives_the_model_that_it_was_made_from(family, kind, device, tmp_path):
    write_gguf(stock := exact_model(family), tmp_path / "model.gguf", kind)
    model, problems = from_pretrained(
        tmp_path, gguf_file="model.gguf", device_map=device, output_loading_info=True
    )
    assert not any(problems.values()) and model.name_or_path == str(tmp_path)
    assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)
    plain = [
        name
        for name, each in model.named_parameters()
        if each.ndim > 1 and "gate." not in name and "wpe" not in name
    ]
    assert bool(plain) == (kind == "F16") != hasattr(model, "hf_quantizer")
    for each in (model, expect_round_trip(model, tmp_path / "saved")):
        each.tie_weights()
        tables = [
            next(iter(x.state_dict().values())).data_ptr()
            for x in (each.lm_head, each.get_input_embeddings())
        ]
        assert (tables[0] == tables[1]) == (family != "qwen3-moe")


def test_a_quantised_embedding_decodes_only_its_rows_and_refuses_what_the_stock_one_does(tmp_path):
    write_gguf(stock := exact_model("gemma3"), tmp_path / "model.gguf", "Q4_0")
    model = from_pretrained(tmp_path, gguf_file="model.gguf", dtype=torch.bfloat16)
    got, want = model.get_input_embeddings(), stock.bfloat16().get_input_embeddings()
    torch.compiler.reset()
    for lookup in (got, torch.compile(got, fullgraph=True, backend="aot_eager")):
        assert_close(lookup(TOKENS), want(TOKENS).detach())
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            lookup(TOKENS)
        assert {event.name for event in profile.events() if "warploom" in event.name} == {
            "warploom::dequantize_rows"
        }
    assert_close(got.weight, want.weight.detach())
    for token in (-1, 50):
        with pytest.raises(IndexError):
            got(torch.tensor([token]))


def test_a_split_file_is_read_whole_and_a_plain_one_can_be_quantised(tmp_path):
    write_gguf(stock := exact_model("qwen3-moe"), tmp_path / "model.gguf", "F16", split_max_tensors=10)
    first = min(tmp_path.iterdir()).name
    assert_close(logits(from_pretrained(tmp_path, gguf_file=first)), logits(stock), atol=1e-4, rtol=1e-4)
    accelerate(stock, quantize="int4")
    assert_close(from_pretrained(tmp_path, gguf_file=first, quantize="int4").state_dict(), stock.state_dict())


def rope(theta=1e4, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 3}
IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])


def random_model(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **IDS, **settings, initializer_range=0.3)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(
    ("family", "settings", "metadata"),
    [
        ("starcoder2", rope(50.0) | {"sliding_window": 3}, {}),
        ("stablelm", rope(50.0, partial_rotary_factor=0.5), {"rope.dimension_count": 8}),
        ("phi3", rope(partial_rotary_factor=0.75) | {"sliding_window": 3}, {"rope.dimension_count": 12}),
        ("phi3", {}, {"attention.sliding_window": 0, "rope.scaling.original_context_length": 4096}),
        (
            "starcoder2",
            {"norm_epsilon": 0.5},
            {"attention.layer_norm_epsilon": 0.5, "attention.causal": True},
        ),
        (
            "gemma2",
            GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
            {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        ),
        (
            "gemma3_text",
            GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0},
            {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0},
        ),
        ("gemma3_text", GEMMA | {"sliding_window_pattern": 1}, {"attention.sliding_window": 0}),
    ],
)
def test_the_file_s_settings_are_the_model_s(family, settings, metadata, tmp_path):
    write_gguf(
        stock := random_model(family, **SIZES, **settings), tmp_path / "model.gguf", "F32", metadata=metadata
    )
    model = from_pretrained(tmp_path, gguf_file="model.gguf", attn_implementation="eager", **IDS)
    assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)


FEW = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1}
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 16, "ssm.time_step_rank": 2}


@pytest.mark.parametrize(
    ("family", "settings", "metadata"),
    [
        # These need their config.
        *((family, SIZES, None) for family in ("gemma", "granite", "olmo", "smollm3")),
        ("mixtral", SIZES | {"num_local_experts": 3}, None),
        ("bloom", FEW, {}),
        (
            "falcon",
            FEW | {"num_attention_heads": 2},
            {"attention.head_count_kv": 1, "tensor_data_layout": "jploski"},
        ),
        (
            "lfm2",
            SIZES | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False, "norm_eps": 0.5},
            {
                "attention.head_count_kv": [0, 1],
                "shortconv.l_cache": 3,
                "attention.layer_norm_rms_epsilon": 0.5,
            },
        ),
        ("mamba", FEW, SSM | {"attention.head_count": 0, "ssm.dt_b_c_rms": False}),
        ("nemotron", SIZES, {"rope.dimension_count": 8, "rope.scaling.type": "none"}),
        ("qwen2", SIZES, {}),
        ("qwen3", SIZES, {}),
        (
            "qwen2_moe",
            SIZES | EXPERTS | {"shared_expert_intermediate_size": 32, "norm_topk_prob": False},
            {"expert_shared_feed_forward_length": 32},
        ),
    ],
)
def test_what_the_converter_does_to_each_architecture_s_tensors_is_undone(
    family, settings, metadata, tmp_path
):
    write_gguf(stock := random_model(family, **settings), tmp_path / "model.gguf", "F32", metadata=metadata)
    keywords = {"config": stock.config} if metadata is None else IDS
    model = from_pretrained(tmp_path, gguf_file="model.gguf", **keywords)
    assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)


def test_an_architecture_whose_tensors_may_have_been_changed_is_refused_even_with_a_config(tmp_path):
    write_gguf(stock := random_model("arcee", **SIZES), tmp_path / "model.gguf", "F32")
    with pytest.raises(NotImplementedError, match="architecture arcee is not read"):
        from_pretrained(tmp_path, gguf_file="model.gguf", config=stock.config)
    write_gguf(random_model("granite", **SIZES), tmp_path / "granite.gguf", "F32")
    with pytest.raises(NotImplementedError, match="config="):
        from_pretrained(tmp_path, gguf_file="granite.gguf")


@pytest.mark.parametrize(
    ("architecture", "layers", "width", "heads", "size", "scalar"),
    [
        ("gemma2", 46, 4608, 32, 128, 144),
        ("gemma3", 62, 5376, 32, 128, 168),
        ("gemma3", 26, 1152, 4, 256, 256),
    ],
)
def test_gemma_s_scores_are_scaled_as_its_size_has_them(architecture, layers, width, heads, size, scalar):
    sizes = {"block_count": layers, "embedding_length": width}
    sizes |= {"attention.head_count": heads, "attention.key_length": size}
    metadata = {"general.architecture": architecture} | {
        f"{architecture}.{key}": x for key, x in sizes.items()
    }
    config = gguf._config("", metadata, {"token_embd.weight": gguf._Tensor([50, width], 0, False)})
    assert config.query_pre_attn_scalar == scalar


@pytest.mark.parametrize(
    "metadata",
    [
        {"logit_scale": 0.5},
        {"attention.causal": False},
        {"attention.sliding_window": 3},
        {"rope.freq_base_swa": 50.0},
        {"rope.dimension_count": 8},
        {"of_a_later_release": "yes"},
    ],
    ids=min,
)
def test_a_setting_that_would_be_ignored_is_refused_unless_a_config_is_given(metadata, tmp_path):
    write_gguf(stock := exact_model("llama"), tmp_path / "model.gguf", "F16", metadata=metadata)
    with pytest.raises(NotImplementedError, match=f"{min(metadata)} of .* config="):
        from_pretrained(tmp_path, gguf_file="model.gguf")
    model = from_pretrained(tmp_path, gguf_file="model.gguf", config=stock.config)
    assert_close(logits(model), logits(stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama3", "yarn", "linear"])
def test_stretched_rotary_positions_are_kept(kind, tmp_path):
    rope = {"rope_type": kind, "rope_theta": 500000.0, "factor": 8.0}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": 8192}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    stock = exact_model("llama", rope_parameters=rope, max_position_embeddings=65536)
    want = stock.model.rotary_emb
    stored = {
        "metadata": {
            "rope.scaling.type": kind,
            "rope.scaling.factor": 8.0,
            "rope.scaling.original_context_length": 8192,
        }
    }
    if kind == "llama3":
        stored = {"tensors": {"rope_freqs.weight": 500000 ** -(torch.arange(8) / 8) / want.inv_freq}}
    write_gguf(stock, tmp_path / "model.gguf", "F16", **stored)
    got = from_pretrained(tmp_path, gguf_file="model.gguf").model.rotary_emb
    assert_close(
        [got.inv_freq, got.attention_scaling], [want.inv_freq, want.attention_scaling], rtol=1e-5, atol=0
    )


@pytest.mark.parametrize(
    ("metadata", "factor"),
    [
        ({"rope.scale_linear": 4.0}, 4),
        ({"rope.scaling.factor": 4.0}, 4),
        ({"rope.scaling.type": "linear"}, 1),
    ],
)
def test_a_stretch_that_is_half_stated_is_read_as_llama_cpp_reads_it(metadata, factor, tmp_path):
    write_gguf(stock := exact_model("llama"), tmp_path / "model.gguf", "F16", metadata=metadata)
    got = from_pretrained(tmp_path, gguf_file="model.gguf").model.rotary_emb.inv_freq
    assert_close(got * factor, stock.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.attn_sinks.weight": torch.ones(2)}, "no place for the tensor blk.0.attn_sinks"),
        ({"rope_freqs.weight": torch.arange(1, 9)}, "config="),
    ],
)
def test_a_tensor_that_would_be_ignored_is_refused(tensors, cause, tmp_path):
    write_gguf(exact_model("llama"), tmp_path / "model.gguf", "F16", tensors=tensors)
    with pytest.raises(NotImplementedError, match=cause):
        from_pretrained(tmp_path, gguf_file="model.gguf")


def test_a_missing_cut_or_foreign_file_is_named(tmp_path, monkeypatch):
    del (partial := exact_model("llama")).model.layers[1].mlp.down_proj
    write_gguf(partial, tmp_path / "partial.gguf", "Q4_0")
    # The working directory's file of the missing one's name is another model's.
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    write_gguf(exact_model("llama"), "missing.gguf", "Q4_0")
    write_gguf(exact_model("llama"), tmp_path / "whole.gguf", "Q4_0")
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "whole.gguf").read_bytes()[:-100])
    (tmp_path / "foreign.gguf").write_text("a list of things to buy")
    for file in ("missing.gguf", "cut.gguf", "foreign.gguf", "partial.gguf"):
        with pytest.raises(OSError, match=file):
            from_pretrained(tmp_path, gguf_file=file)
