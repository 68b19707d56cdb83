"""`accelerate` on PyTorch's own attention and transformer layers."""

import copy
import itertools

import pytest
import torch
from test_accelerate import Operators
from torch import nn
from torch.testing import assert_close

from warploom.torch import accelerate

STOCK_PRODUCTS = {"mm", "addmm", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}


def stock_and_accelerated(stock, device):
    torch.manual_seed(0)
    for parameter in stock.to(device).parameters():
        nn.init.normal_(parameter, std=0.3)
    model = copy.deepcopy(stock)
    report = accelerate(model)
    assert report.attention and not report.skipped and not report.left
    return stock, model


@pytest.mark.parametrize("layout", ["batch first", "tokens first", "no batch"])
@pytest.mark.parametrize("inputs", ["one", "two", "three", "three widths"])
def test_attention_gives_the_stock_results_and_gradients_for_every_mask(layout, inputs, device):
    widths = {"kdim": 6, "vdim": 10, "bias": False} if inputs == "three widths" else {}
    both = stock_and_accelerated(
        nn.MultiheadAttention(8, 2, batch_first=layout == "batch first", **widths), device
    )
    batch, keys = () if layout == "no batch" else (3,), 4 if inputs == "one" else 5

    def tokens(count, width):
        shape = (count, *batch) if layout == "tokens first" else (*batch, count)
        return torch.randn(*shape, width, device=device, requires_grad=True)

    query = tokens(4, 8)
    key = query if inputs == "one" else tokens(keys, widths.get("kdim", 8))
    value = key if inputs in ("one", "two") else tokens(keys, widths.get("vdim", 8))
    causal = torch.ones(4, keys, dtype=torch.bool, device=device).triu(1)
    each_head = torch.randn(2 * (batch or (1,))[0], 4, keys, device=device)
    padding = (torch.arange(keys, device=device) == 2).expand(*batch, keys)
    masks = [
        {},
        {"attn_mask": causal, "key_padding_mask": padding},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": each_head, "key_padding_mask": -3.0 * padding, "average_attn_weights": False},
    ]
    for mask, need_weights in itertools.product(masks, [False, True]):
        results = []
        for module in both:
            with Operators() as operators:
                y, weights = module(query, key, value=value, need_weights=need_weights, **mask)
            grads = torch.autograd.grad(y.square().sum(), [query, key, value, *module.parameters()])
            results.append([y, weights, grads])
        assert_close(*results, atol=1e-4, rtol=1e-4)
        assert not operators.names & STOCK_PRODUCTS


def test_a_mistake_gets_the_stock_error(device):
    x = torch.randn(4, 3, 8, device=device)
    _, module = stock_and_accelerated(nn.MultiheadAttention(8, 2), device)
    for keywords, cause in [
        ({"attn_mask": x[0] > 0}, "attn_mask is"),
        ({"is_causal": True}, "Need attn_mask"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            module(x, x, x, **keywords)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_a_whole_transformer_runs_on_warploom_in_inference_too(norm_first, device, call):
    stock = nn.Transformer(8, 2, 1, 1, 12, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    (stock, model), x = stock_and_accelerated(stock, device), torch.randn(2, 5, 8, device=device)
    assert_close(call(model, x, x[:, :3]), stock(x, x[:, :3]), atol=1e-4, rtol=1e-4)
    with Operators() as operators:
        model(x, x)
    assert "matmul" in operators.names and not operators.names & STOCK_PRODUCTS
    # With padding, the stock encoder hands its layers nested tensors.
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    assert_close(
        *(each.encoder(x, src_key_padding_mask=padding) for each in (model, stock)), atol=1e-4, rtol=1e-4
    )
