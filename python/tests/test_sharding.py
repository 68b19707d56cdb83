"""Two processes on the CPU, which talk over the loopback interface."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import warploom
from warploom.torch import accelerate


def check_placements(mesh):
    a, b, bias = torch.randn(2, 6, 8), torch.randn(8, 10), torch.randn(10)
    z = a @ b + bias
    cases = [
        (Shard(0), Replicate(), "relu", Shard(0), z.relu()),
        (Shard(1), Replicate(), "relu", Shard(1), z.relu()),
        (Replicate(), Shard(1), "relu", Shard(2), z.relu()),
        (Shard(2), Shard(0), None, Partial(), z),
        # These differ from the case before only in the activation, so a cached rule would be wrong.
        (Shard(2), Shard(0), "gelu", None, F.gelu(z)),
    ]
    for on_a, on_b, activation, on_result, want in cases:
        left, right, added = (
            distribute_tensor(x, mesh, [on]) for x, on in [(a, on_a), (b, on_b), (bias, Replicate())]
        )
        result = warploom.matmul(left, right, bias=added, activation=activation)
        assert on_result in (None, *result.placements)
        assert_close(result.full_tensor(), want)


def check_tensor_parallel_mlp(mesh):
    stock, x = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)), torch.randn(3, 5, 8)
    model = copy.deepcopy(stock)
    accelerate(model)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    got, want = model(x), stock(x)
    assert_close(got, want)
    got.square().sum().backward()
    want.square().sum().backward()
    assert_close([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in stock.parameters()])


def run_one_of_two(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_placements(mesh)
    check_tensor_parallel_mlp(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes_match_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_one_of_two, ((tmp_path / "store").as_uri(),), nprocs=2)
