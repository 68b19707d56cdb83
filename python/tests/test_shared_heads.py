"""The back end's rewrite of an attention whose keys and values are repeated for each query's head."""

import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewritten
from torch.testing import assert_close


def by_expanding(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(len(x), -1, *x.shape[2:])


def by_interleaving(x):
    return x.repeat_interleave(3, dim=1)


def by_tiling(x):
    """Repeats the heads in another order than that of `enable_gqa`."""
    return x[:, None].expand(-1, 3, -1, -1, -1).reshape(len(x), -1, *x.shape[2:])


def arguments(device, positions=1):
    torch.manual_seed(0)
    shapes = [(2, 6, positions, 64), (2, 2, 16, 64), (2, 2, 16, 64)]
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def heads_read(compiled):
    """The heads of the keys that the graph's fused attention reads."""
    (attention,) = (x for x in compiled.graphs[0].nodes if "_scaled_dot_product" in str(x.target))
    return attention.args[1].meta["val"].shape[1]


def has_kernel_for_shared_heads(query, key, value):
    choice = torch._fused_sdp_choice(query, key, value, enable_gqa=True)
    return choice != int(torch.nn.attention.SDPBackend.MATH)


@pytest.mark.parametrize(
    ("repeat", "positions", "may_share"),
    [(by_expanding, 1, True), (by_interleaving, 1, True), (by_tiling, 1, False), (by_expanding, 5, False)],
)
@torch.no_grad()
def test_a_step_of_decoding_reads_each_head_once(repeat, positions, may_share, device):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, repeat(key), value=repeat(value), scale=0.2)

    compiled, given = Rewritten(attend), arguments(device, positions)
    assert_close(compiled(*given), attend(*given), atol=0.02, rtol=0.02)
    assert heads_read(compiled) == (2 if may_share and has_kernel_for_shared_heads(*given) else 6)


@torch.no_grad()
def test_a_cache_that_is_written_after_its_copy_is_read_as_it_was(device):
    def attend(query, key, value, mask):
        copies = by_expanding(key), by_expanding(value)
        value.zero_()
        return F.scaled_dot_product_attention(query, *copies, mask)

    mask = (torch.arange(16, device=device) < 9).view(1, 1, 1, 16)
    want = attend(*arguments(device), mask)
    assert_close(Rewritten(attend)(*arguments(device), mask), want, atol=0.02, rtol=0.02)
