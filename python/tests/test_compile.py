"""The back end of `torch.compile` as a user meets it. The tests that run Inductor's own compiler are few and small."""

import copy
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from rewriting import Rewritten, assert_as_accurate, widened, with_gradients
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from warploom.torch._compile import backend, inductor, race


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def mlp(x, w, b, v):
    return F.linear(F.gelu(F.linear(x, w, b)), v)


def mlp_arguments(device, rows=5, width=32):
    shapes = [(2, rows, 16), (width, 16), (width,), (8, width)]
    return [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]


def test_it_is_found_with_no_import_and_its_code_comes_back_from_the_disk_cache(tmp_path, device):
    program = f"""
import sys, torch
x, w = torch.ones(3, 8, device="{device}").bfloat16(), torch.ones(5, 8, device="{device}").bfloat16()
assert "warploom" not in sys.modules
y = torch.compile(lambda x, w: (x @ w.T).relu() * 2, backend="warploom")(x, w)
print(y.sum().item(), torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    outputs = [
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) for _ in range(2)
    ]
    assert outputs == ["240.0 0\n", "240.0 1\n"]


@pytest.mark.parametrize("options", [{"dynamic": True}, {"mode": "reduce-overhead"}])
def test_training_through_inductor_makes_direct_calls(options, device):
    before, compiled = config.get_config_copy(), torch.compile(mlp, backend=backend, **options)
    # Rows of 301 elements are padded. A CUDA graph is replayed from the third call on.
    for rows in (5, 7, 3) if "dynamic" in options else (5, 5, 5):
        arguments = mlp_arguments(device, rows, width=301)
        torch.compiler.cudagraph_mark_step_begin()
        got = [x.clone() for x in with_gradients(compiled, *arguments)]
        assert_as_accurate(
            got, with_gradients(mlp, *arguments), with_gradients(mlp, *map(widened, arguments))
        )
    assert config.get_config_copy() == before
    _, codes = run_and_get_code(with_gradients, torch.compile(mlp, backend=backend), *arguments)
    for code in codes:
        assert "prepare(" in code and "extern_kernels." not in code and not re.search(r"buf\d+ = torch", code)


def test_one_backward_pass_serves_each_length_of_what_a_launch_saves(device):
    def layer(x, w):
        return F.linear(x, w).tanh().cumsum(-1)

    compiled, w = torch.compile(layer, backend=backend), torch.randn(301, 8, device=device).requires_grad_()
    for length in (9, 12):
        x = torch.randn(2, length, 8, device=device) / 4
        torch._dynamo.mark_dynamic(x, 1)
        got, stock = (with_gradients(each, x, w) for each in (compiled, layer))
        assert_as_accurate(got, stock, with_gradients(layer, *map(widened, (x, w))))


def test_two_views_of_a_sum_with_a_transposed_addend_have_its_values(device):
    def views(x, w, addend):
        total = addend.T + F.linear(x, w)
        return total[x.shape[0] // 2 :], total[:, 3:]

    x, w, addend = (
        torch.randn(shape, device=device).requires_grad_() for shape in [(6, 8), (16, 8), (16, 6)]
    )
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(addend, 1)
    got = torch.compile(views, backend=backend)(x, w, addend)
    torch.testing.assert_close(got, views(x, w, addend), atol=1e-4, rtol=1e-4)


def test_a_launch_writes_the_pieces_of_a_concatenation_in_place(device):
    def gated(x, w, b, v):
        gate, up = F.linear(x, w, b).chunk(2, -1)
        return F.linear(F.silu(gate) * up, v[:, :16])

    arguments = mlp_arguments(device, rows=300)
    got, codes = run_and_get_code(with_gradients, torch.compile(gated, backend=backend), *arguments)
    assert_as_accurate(
        got, with_gradients(gated, *arguments), with_gradients(gated, *map(widened, arguments))
    )
    assert not any("fused_cat" in code or "_cat_" in code for code in codes)


def test_a_cache_is_written_in_place_and_its_end_is_still_reported(device):
    def write(x, w, cache, at):
        cache[:, :, at] = F.linear(x, w).unflatten(-1, (2, 8)).transpose(1, 2)

    x, w = (torch.randint(-3, 4, shape, device=device).bfloat16() for shape in [(3, 1, 16), (16, 16)])
    got, want = (torch.ones(3, 2, 6, 8, device=device).bfloat16() for _ in range(2))
    compiled, at = torch.compile(write, backend=backend), torch.tensor([-2], device=device)
    _, (code,) = run_and_get_code(compiled, x, w, got, at)
    write(x, w, want, at)
    assert torch.equal(got, want)
    # Only the positions are allocated, and their kernel holds the check.
    assert "scatter" in code and code.count("= empty_strided_") == 1 and "index out of bounds" in code


def test_generate(device):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=64, initializer_range=0.3)
    )
    model, prompt = model.to(device).eval(), torch.tensor([[3, 1, 4]], device=device)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    how = transformers.CompileConfig(backend="warploom")
    how._compile_all_devices = True
    got, codes = run_and_get_code(
        model.generate, prompt, cache_implementation="static", compile_config=how, **options
    )
    assert got.tolist() == model.generate(prompt, **options).tolist()
    assert any("scatter(" in code for code in codes)


def test_a_graph_with_no_product_to_take_is_left_as_it_is(capsys):
    def integers(a, b):
        return (a @ b).relu()

    a, b = torch.arange(24 * 40).view(24, 40) % 7 - 3, torch.arange(40 * 16).view(40, 16) % 5
    compiled = Rewritten(integers, options={"warploom.explain": True})
    assert torch.equal(compiled(a, b), integers(a, b)) and compiled.others() == {"mm", "relu"}
    assert "[24, 40], [40, 16] stays as it is: its result is torch.int64" in capsys.readouterr().err


def test_the_explanation_says_what_was_fused_and_what_was_not(capsys, device):
    with torch.no_grad():
        Rewritten(lambda *given: mlp(*given).amin(1), options={"warploom.explain": True})(
            *mlp_arguments(device)
        )
    assert capsys.readouterr().err.splitlines() == [
        "warploom: products taken: 2; launches: 2; products left: 0",
        "   1 x 10x32x16 bf16: bf16(gelu(acc + x0))",
        "   1 x 10x8x32 bf16",
        "         left to Inductor, since an epilogue cannot compute it: amin",
    ]


@pytest.mark.parametrize(("times", "is_taken"), [((1.0, 2.0), True), ((2.0, 1.0), False)])
def test_a_race_keeps_the_faster_side(times, is_taken, monkeypatch, device):
    timed, measure = [], inductor.milliseconds

    def milliseconds(*arguments):
        timed.append(measure(*arguments))
        return times[len(timed) - 1]

    monkeypatch.setattr(inductor, "milliseconds", milliseconds)
    monkeypatch.setattr(race, "_TIMES", {})
    x, w = torch.randn(9, 32, device=device), torch.randn(32, 32, device=device)
    state, compiled = (
        torch.get_rng_state(),
        Rewritten(lambda x, w: x @ w @ w, options={"warploom.race": True}),
    )
    assert_close(compiled(x, w), x @ w @ w, atol=1e-3, rtol=1e-4)
    assert len(timed) == 2 and min(timed) > 0 and torch.equal(torch.get_rng_state(), state)
    assert compiled.stock_products() == (set() if is_taken else {"mm"})


def test_the_users_own_pass_runs_first(device):
    seen = []
    options = {"post_grad_custom_post_pass": lambda graph: seen.extend(node.target for node in graph.nodes)}
    compiled = Rewritten(lambda x, w: x @ w, options=options)
    compiled(*(torch.ones(shape, device=device).bfloat16() for shape in [(9, 32), (32, 32)]))
    assert torch.ops.aten.mm.default in seen and compiled.launches()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'; it has default"),
        ({"options": {"warploom.explian": True}}, "did you mean 'warploom.explain'"),
        ({"options": {"warploom.explain": "no"}}, "must be True or False"),
        ({"options": {"cpp_wrapper": True}}, "under cpp_wrapper cannot call Warploom; turn it off"),
    ],
)
def test_an_unsupported_option_gets_one_line(keywords, message):
    with pytest.raises(BackendCompilerFailed, match=message) as raised:
        torch.compile(torch.matmul, backend=backend, **keywords)(torch.ones(2, 2), torch.ones(2, 2))
    assert "\n" not in str(raised.value.inner_exception)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


def train_one_of_two(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    stock, x = Mlp(), torch.randn(2, 5, 16)
    stock(x).square().mean().backward()

    def tensor_parallel(model):
        return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    ways = [(nn.parallel.DistributedDataParallel, x[rank, None]), (tensor_parallel, x)]
    # PyTorch 2.6's own FSDP2 does not run on the CPU.
    if hasattr(torch.cpu.Stream, "record_event"):
        ways.append((lambda model: fully_shard(model, mesh=mesh), x[rank, None]))
    for distribute, own in ways:
        model = copy.deepcopy(stock)
        model.zero_grad()
        compiled = Rewritten(distribute(model), fullgraph=False)
        compiled(own).square().mean().backward()
        grads = [
            p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()
        ]
        assert_close(grads, [p.grad for p in stock.parameters()])
        assert "gelu" in compiled.epilogues(0)[0] and not compiled.stock_products()
    dist.barrier()
    dist.destroy_process_group()


def test_ddp_fsdp2_and_dtensor_match_one_process(tmp_path, monkeypatch):
    """Two processes on the CPU, which talk over the loopback interface."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_one_of_two, ((tmp_path / "store").as_uri(),), nprocs=2)
