"""Every line of `surface.txt` is a promise, so a release may add to it but change nothing."""

import inspect
from pathlib import Path

import torch

import warploom
import warploom.torch


def members(owner, names):
    for name in names:
        member = getattr(owner, name)
        if not callable(member):
            yield f"{owner.__name__}.{name}"
            continue
        signature = inspect.signature(member)
        public = [each for each in signature.parameters.values() if not each.name.startswith("_")]
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in public])
        yield f"{owner.__name__}.{name}{bare}"
        if inspect.isclass(member):
            yield from members(member, sorted(each for each in vars(member) if not each.startswith("_")))


def test_the_public_names_and_the_operators_are_those_of_the_snapshot():
    lines = [line for module in (warploom, warploom.torch) for line in members(module, module.__all__)]
    operators = ["matmul", "product", "quantize_activations", "no_gradient", "product_onto", "dequantize"]
    operators += ["dequantize_rows", "grouped_outer", "products", "new_results", "products_into"]
    lines += [str(getattr(torch.ops.warploom, name).default._schema) for name in operators]
    assert lines == (Path(__file__).parents[1] / "surface.txt").read_text("utf-8").splitlines()
