"""The native call that is parsed once, which compiled graphs and accelerated layers use."""

import pytest
import torch

import warploom
from warploom._native import Argument, Prepared
from warploom._pytorch import FRAMEWORK

X, WEIGHT, THIRD = map(Argument, range(3))


def test_one_call_serves_any_shapes_and_strides(whole):
    call = Prepared(FRAMEWORK, {"a": X, "b": WEIGHT, "is_linear": True, "bias": THIRD, "activation": "relu"})
    for x, weight in [
        (whole(3, 8), whole(5, 8)),
        (whole(2, 7, 9), whole(9, 5).T),
        (whole(3, 8), whole(5, 8)),
    ]:
        bias = whole(5)
        assert torch.equal(call(x, weight, bias), (x @ weight.T + bias).relu())


def test_outputs_may_be_arguments_and_other_arrays_stay_bound(whole):
    x, weight, scale, y, sums = whole(3, 8), whole(8, 5), whole(5), whole(3, 5), whole(3)
    request = {"a": X, "b": weight, "epilogue": "acc * s, row_sum(acc)", "operands": {"s": scale}}
    Prepared(FRAMEWORK, {**request, "out": (Argument(1), Argument(2))})(x, y, sums)
    assert torch.equal(y, x @ weight * scale) and torch.equal(sums, (x @ weight).sum(1))


def test_a_quantised_weight_takes_its_data_from_each_call(whole):
    x, weights = whole(3, 128), [warploom.quantize(whole(8, 128), "int8") for _ in range(2)]
    call = Prepared(FRAMEWORK, {"a": X, "b": warploom.QuantizedWeight(weights[0].description, WEIGHT)})
    for weight in weights:
        assert torch.equal(call(x, weight.data), warploom.linear(x, weight))


def test_mistakes_are_refused(whole):
    with pytest.raises(ValueError, match="column"):
        Prepared(FRAMEWORK, {"a": X, "b": WEIGHT, "epilogue": "acc + *"})
    with pytest.raises(TypeError, match="argument 1 is needed, but 1 were given"):
        Prepared(FRAMEWORK, {"a": X, "b": WEIGHT})(whole(2, 2))


def test_several_requests_are_siblings(whole):
    x, first, second = whole(3, 8), whole(8, 5), whole(8, 2)
    results = Prepared(FRAMEWORK, {"a": X, "b": WEIGHT}, {"a": X, "b": THIRD, "alpha": 2})(x, first, second)
    assert [each.tolist() for each in results] == [(x @ first).tolist(), (2 * x @ second).tolist()]
