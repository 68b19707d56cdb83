"""Races whole models with random weights under `torch.compile`'s own back end and under Warploom's.

docs/compile.md has the method and the figures. Needs transformers, and peft for LoRA.
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# Each case has one core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import torch.nn.functional as F
import transformers
import transformers.masking_utils
from contest import Case, Contender, Rules, hold
from torch import Tensor, nn

from warploom.torch import accelerate

IS_TINY = "--tiny" in sys.argv
DEVICE = "cpu" if IS_TINY else "cuda"
CONTEXT = 512

torch._dynamo.config.recompile_limit = 64
# While a graph is captured, transformers would build masks that it otherwise does without.
transformers.masking_utils.is_tracing = lambda *_: False  # type: ignore[attr-defined]

Compiler = Callable[[Any], Any]
Makers = dict[str, Callable[[], Contender]]

inductor: Callable[..., Any] = partial(
    torch.compile, dynamic=False, backend="aot_eager" if IS_TINY else "inductor"
)
warploom: Compiler = partial(torch.compile, dynamic=False, backend="warploom")
COMPILERS: dict[str, Compiler] = {
    "eager": lambda function: function,
    "inductor": inductor,
    "warploom": warploom,
}


def configure(kind: str, hidden: int, inner: int, heads: int, layers: int, **further: Any) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    if IS_TINY:
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
        further |= {name: 2 for name in further.keys() & {"num_key_value_heads"}} | {"vocab_size": 301}
    layers = min(layers, 2) if IS_TINY else layers
    return transformers.AutoConfig.for_model(
        kind, **sizes, num_hidden_layers=layers, pad_token_id=0, **further
    )


GPT2 = configure("gpt2", 768, 3072, 12, 12, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
LLAMA_1B = configure(
    "llama", 2048, 8192, 32, 16, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True
)
#: Its 32 layers take turns with the weights of two, which are far beyond L2.
LLAMA_8B = configure("llama", 4096, 14336, 32, 2, num_key_value_heads=8, vocab_size=128256)
QWEN = configure(
    "qwen2", 896, 4864, 14, 24, num_key_value_heads=2, vocab_size=151936, tie_word_embeddings=True
)
VIT = configure("vit", 768, 3072, 12, 12)
EXPERTS = configure(
    "qwen3_moe", 2048, 6144, 32, 1, num_key_value_heads=4, moe_intermediate_size=64 if IS_TINY else 768,
    num_experts=8 if IS_TINY else 128, num_experts_per_tok=8, vocab_size=1024,
)  # fmt: skip


def build(
    config: Any, kind: Any = transformers.AutoModelForCausalLM, dtype: torch.dtype = torch.bfloat16
) -> Any:
    with torch.device(DEVICE):
        return kind.from_config(config, dtype=dtype).eval()


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(
        1, 300, (min(batch, 2), min(length, 16)) if IS_TINY else (batch, length), device=DEVICE
    )


def each_compiler(make: Callable[[Compiler], Contender]) -> Makers:
    return {name: partial(make, compiler) for name, compiler in COMPILERS.items()}


class Layers(nn.ModuleList):
    """Consecutive layers that are compiled as one graph, which then serves every other such run of layers."""

    def forward(self, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        for layer in self:
            x = layer(x, *arguments, **keywords)
        return x


def in_runs(layers: Any, length: int, compiler: Compiler) -> list[nn.Module]:
    return [compiler(Layers(layers[first : first + length])) for first in range(0, len(layers), length)]


# Inference


class LastPlace:
    """A static cache for two layers that is always written at its last place, so that a step can be repeated."""

    def __init__(self, config: Any, batch: int) -> None:
        shape = batch, config.num_key_value_heads, CONTEXT, config.hidden_size // config.num_attention_heads
        self.tensors = [
            [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for _ in "kv"] for _ in range(2)
        ]
        self.place = torch.tensor([CONTEXT - 1], device=DEVICE)

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        return [
            old.index_copy_(2, self.place, new)
            for old, new in zip(self.tensors[layer], (keys, values), strict=True)
        ]


def language_model(config: Any, depth: int, batch: int, length: int) -> Makers:
    """The last token's logits: one step of decoding if `length` is 1, and else a prefill."""
    stock, ids, depth = build(config), tokens(batch, length), 2 if IS_TINY else depth
    for index, layer in enumerate(stock.model.layers):
        layer.self_attn.layer_idx = index % 2
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "use_cache": False,
        "logits_to_keep": 1,
    }
    if length == 1:
        cache, mask = LastPlace(config, len(ids)), ids.new_ones([len(ids), 1, 1, CONTEXT], dtype=torch.bool)
        inputs |= {"past_key_values": cache, "position_ids": cache.place[None], "attention_mask": mask}

    def make(compiler: Compiler, quantize: str | None = None) -> Contender:
        model = sharing_weights(stock)
        if quantize:
            accelerate(model, quantize=quantize, constant_weights=True)
        runs = in_runs(model.model.layers, 2, compiler)
        model.model.layers = nn.ModuleList(runs * (depth // 2 // len(runs)))
        model.config.num_hidden_layers = depth // 2
        step = torch.no_grad()(lambda: model(**inputs).logits)
        return Contender(step, is_captured=length == 1, is_checked=not quantize)

    makers = each_compiler(make)
    if (batch, length) == (1, 1):
        # Under this option of gpt-fast's, Inductor writes the products of one row itself.
        makers["tuned"] = partial(make, partial(inductor, options={"coordinate_descent_tuning": True}))
    if (batch, length, config) == (1, 1, LLAMA_8B):
        makers["warploom int4"] = partial(make, warploom, "int4")
    return makers


def generate() -> Makers:
    """`generate` for 64 tokens with a static cache, under which transformers compiles the whole model itself."""
    stock, prompt = build(QWEN), tokens(1, 16)
    options = {
        "min_new_tokens": 64,
        "max_new_tokens": 64,
        "do_sample": False,
        "cache_implementation": "static",
    }
    # One token is forced, so that a rounding cannot send two contenders different ways.
    options |= {"sequence_bias": [[[7], 1e4]], "output_logits": True, "return_dict_in_generate": True}

    def make(backend: str) -> Contender:
        model, how = sharing_weights(stock), transformers.CompileConfig(backend=backend)
        mask = torch.ones_like(prompt)
        return Contender(
            lambda: model.generate(prompt, attention_mask=mask, compile_config=how, **options).logits[-1]
        )

    return {backend: partial(make, backend) for backend in ("inductor", "warploom")}


def vision(dtype: torch.dtype) -> Makers:
    stock = build(VIT, transformers.AutoModel, dtype)
    images = torch.randn(1 if IS_TINY else 64, 3, VIT.image_size, VIT.image_size, dtype=dtype, device=DEVICE)

    def make(compiler: Compiler) -> Contender:
        model = sharing_weights(stock)
        model.layers = nn.ModuleList(in_runs(model.layers, 4, compiler))
        return Contender(torch.no_grad()(lambda: model(images).last_hidden_state), is_captured=True)

    return each_compiler(make)


# Training


def plain_loss(head: Any, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(head(x).float(), labels)


def padded_loss(head: Any, x: Tensor, labels: Tensor) -> Tensor:
    """The usual remedy for an odd vocabulary, which cuBLAS multiplies slowly."""
    spare = -len(head.weight) % 64
    logits = F.linear(x, F.pad(head.weight, (0, 0, 0, spare))).float()
    is_spare = torch.arange(logits.shape[1], device=x.device) >= len(head.weight)
    return F.cross_entropy(logits.masked_fill(is_spare, -1e30), labels)


def backward(loss: Callable[[], Tensor], weights: list[Tensor]) -> Tensor:
    """A sample of the gradients of `loss`. There is no optimiser, and no gradient is kept."""
    gradients = torch.autograd.grad(loss(), weights, allow_unused=True)
    return torch.cat([each[:8].flatten()[:4096] for each in gradients[:8] if each is not None])


def training(config: Any, batch: int, length: int, has_adapters: bool = False) -> Makers:
    """A forward pass, the loss and a backward pass. Each layer is a graph, and so is the head with its loss."""
    stock, ids = build(config).train(), tokens(batch, length)
    if has_adapters:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        stock = peft.get_peft_model(stock, adapters, autocast_adapter_dtype=False).get_base_model()
    weights, labels = [x for x in stock.parameters() if x.requires_grad], ids.roll(-1, 1).flatten()

    def make(
        compiler: Compiler, loss: Callable[..., Tensor] = plain_loss, is_accelerated: bool = False
    ) -> Contender:
        model, loss = sharing_weights(stock), compiler(loss)
        if is_accelerated:
            accelerate(model)
        body, mask = model.base_model, torch.ones_like(ids)
        name = "h" if hasattr(body, "h") else "layers"
        layers = nn.ModuleList(in_runs(getattr(body, name), 1, compiler))

        def forward(layers: nn.ModuleList) -> Tensor:
            setattr(body, name, layers)
            x = body(ids, attention_mask=mask, use_cache=False).last_hidden_state
            return loss(model.lm_head, x.flatten(0, 1), labels)

        step, warm = (partial(backward, partial(forward, each), weights) for each in (layers, layers[:2]))
        return Contender(step, warm)

    makers = each_compiler(make) | {"accelerate": partial(make, COMPILERS["eager"], is_accelerated=True)}
    if config.vocab_size % 64:
        makers["inductor padded"] = partial(make, inductor, padded_loss)
    return makers


def whole(config: Any, batch: int, length: int, trains: bool) -> Makers:
    """A model of few layers with no head, as one graph."""
    stock, ids = build(config, transformers.AutoModel), tokens(batch, length)
    mixture = torch.randn(*ids.shape, config.hidden_size, dtype=torch.bfloat16, device=DEVICE)

    def make(compiler: Compiler) -> Contender:
        model = compiler(sharing_weights(stock))

        def forward() -> Tensor:
            return model(ids, use_cache=False).last_hidden_state

        if not trains:
            return Contender(torch.no_grad()(forward))
        return Contender(partial(backward, lambda: (forward() * mixture).sum(), [*stock.parameters()]))

    return each_compiler(make)


def experts() -> Makers:
    """A training step of one block of experts, on 4,096 tokens."""
    block = build(EXPERTS, transformers.AutoModel).layers[0].mlp
    x = torch.randn(*tokens(1, 4096).shape, EXPERTS.hidden_size, dtype=torch.bfloat16, device=DEVICE)
    leaves = [x.requires_grad_(), *block.parameters()]

    def make(compiler: Compiler) -> Contender:
        compiled = compiler(sharing_weights(block))
        return Contender(partial(backward, lambda: (compiled(x) * x.detach()).sum(), leaves))

    return each_compiler(make)


# The host


def host() -> Makers:
    """A thousand products too small to occupy the GPU, so a step's milliseconds are one call's microseconds."""
    weights = [torch.eye(128, dtype=torch.bfloat16, device=DEVICE) for _ in range(2 if IS_TINY else 100)]
    start = torch.randn(16, 128, dtype=torch.bfloat16, device=DEVICE)

    def chain(x: Tensor) -> Tensor:
        for weight in weights:
            x = F.linear(x, weight)
        return x

    def make(compiler: Compiler) -> Contender:
        compiled = compiler(chain)
        return Contender(lambda: [compiled(start) for _ in range(10)][-1])

    return each_compiler(make)


def cold(name: str) -> Makers:
    """Only the contender `name` on a small training step, so that it is the first to compile in its process."""
    return {name: training(configure("llama", 1024, 4096, 16, 2, vocab_size=32000), 4, 1024)[name]}


CASES: dict[str, Case] = {
    "train-gpt2": partial(training, GPT2, 16, 1024),
    "train-llama": partial(training, LLAMA_1B, 2, 2048),
    "train-lora": partial(training, LLAMA_1B, 2, 2048, has_adapters=True),
    "train-experts": experts,
    "vit-bf16": partial(vision, torch.bfloat16),
    "vit-f32": partial(vision, torch.float32),
    "prefill": partial(language_model, LLAMA_8B, 32, 1, 4096),
    "decode-1": partial(language_model, LLAMA_8B, 32, 1, 1),
    "decode-16": partial(language_model, LLAMA_8B, 32, 16, 1),
    "decode-small": partial(language_model, QWEN, 24, 1, 1),
    "generate": generate,
    "bert": partial(whole, configure("bert", 1024, 4096, 16, 2), 64, 512, trains=True),
    "gpt-neox": partial(whole, configure("gpt_neox", 2048, 8192, 16, 2), 8, 1024, trains=True),
    "phi3": partial(whole, configure("phi3", 3072, 8192, 32, 2), 8, 1024, trains=False),
    "gemma2": partial(whole, configure("gemma2", 2304, 9216, 8, 2, vocab_size=32000), 8, 1024, trains=False),
    "opt": partial(whole, configure("opt", 2048, 8192, 32, 2, ffn_dim=8192), 8, 1024, trains=False),
    "host": host,
    "cold-inductor": partial(cold, "inductor"),
    "cold-warploom": partial(cold, "warploom"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(CASES)}")
    parser.add_argument("--only", action="append", default=[], metavar="CONTENDER", help="may be repeated")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long each case is timed")
    parser.add_argument("--deadline", type=float, default=600, help="seconds until compiling is given up")
    parser.add_argument("--profile", action="store_true", help="also record each contender's kernels")
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU, whose times mean nothing")
    parser.add_argument("--out", type=Path, default=Path("models.json"))
    given = parser.parse_args()
    if unknown := [name for name in given.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    rules = Rules(DEVICE, given.seconds, given.deadline, tuple(given.only), given.profile)
    sys.exit(not hold({name: CASES[name] for name in given.cases or CASES}, rules, given.out))


if __name__ == "__main__":
    main()
