"""`linear_cross_entropy`, and its use by the back end of `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewritten, assert_as_accurate, check, widened, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode

from warploom.torch import _loss_operators, linear_cross_entropy
from warploom.torch._compile import losses

CLASSES, DEPTH = 301, 16


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Chunks of 32 rows, and no size below which the back end leaves a loss alone."""
    monkeypatch.setattr(_loss_operators, "_ROWS", {"cpu": 32, "cuda": 32})
    monkeypatch.setattr(losses, "_FEWEST_LOGITS", 0)


@pytest.fixture
def layer(device):
    def make(*leading, dtype=torch.bfloat16, scale=1.0):
        torch.manual_seed(0)
        shapes = [(*leading, DEPTH), (CLASSES, DEPTH), (CLASSES,)]
        x, weight, bias = (torch.randn(shape, device=device) for shape in shapes)
        target = torch.randint(CLASSES, leading, device=device)
        target.view(-1)[1::4] = -100
        x, weight, bias = (each.to(dtype).requires_grad_() for each in (x * scale, weight / 4, bias))
        return x, weight, target, bias

    return make


def stock(x, weight, target, bias=None, **options):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits.view(-1, logits.shape[-1]), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def assert_like_stock(arguments, function=linear_cross_entropy, **options):
    def results(function, arguments):
        return with_gradients(lambda *given: function(*given, **options) * 1.3, *arguments)

    got, theirs = results(function, arguments), results(stock, arguments)
    want = results(stock, [*map(widened, arguments)])
    # One number's error is too much a matter of chance to compare.
    torch.testing.assert_close(
        got[0].double(), want[0], rtol=1e-5, atol=1e-5 + 1e-6 * float(arguments[0].abs().max())
    )
    assert_as_accurate(got[1:], theirs[1:], want[1:])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("leading", [(20,), (3, 25)])
def test_the_loss_and_its_gradients_are_as_accurate_as_pytorchs(leading, dtype, reduction, layer):
    assert_like_stock(layer(*leading, dtype=dtype), reduction=reduction)


@pytest.mark.parametrize("frozen", [0, 1, 3])
@pytest.mark.parametrize("rows", [40, 70])
def test_any_argument_may_need_no_gradient(frozen, rows, layer):
    arguments = layer(rows)
    arguments[frozen].requires_grad_(False)
    assert_like_stock(arguments)
    assert_like_stock(arguments[:3], reduction="none")


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("scale", [12.0, 100.0, 1e4, 1e30])
def test_huge_logits_do_not_overflow(scale, reduction, layer):
    assert_like_stock(layer(70, scale=scale), reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mask", [-1e30, -torch.inf])
def test_a_target_that_the_bias_masks_leaves_the_other_classes_their_gradients(mask, dtype, layer):
    x, weight, target, bias = layer(70, dtype=dtype)
    bias.data[target[0]] = mask
    assert_like_stock((x, weight, target, bias))


def test_a_sure_row_keeps_the_digits_of_its_loss(device):
    x, weight = torch.tensor([[30.0]], device=device), torch.tensor([[1.0], [0.0]], device=device)
    loss = linear_cross_entropy(x, weight, torch.tensor([0], device=device))
    assert loss.item() == pytest.approx(torch.tensor(-30.0).exp().item(), rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_rows_and_only_ignored_rows(dtype, layer):
    x, weight, target, bias = layer(5, dtype=dtype)
    for given in [(x[:0], weight, target[:0], bias), (x, weight, torch.full_like(target, 7), bias)]:
        loss, *gradients = with_gradients(lambda *given: linear_cross_entropy(*given, 7), *given)
        assert loss.isnan() and not any(each.any() for each in gradients)
        results = with_gradients(lambda *given: linear_cross_entropy(*given, 7, "sum"), *given)
        assert not any(each.any() for each in results)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_grows_as_tokens_times_classes(reduction, layer, monkeypatch):
    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            results = function(*args, **(kwargs or {}))
            largest.extend(
                x.numel() for x in torch.utils._pytree.tree_leaves(results) if isinstance(x, torch.Tensor)
            )
            return results

    product = _loss_operators._product

    def watched(a, b, *rest, is_linear=False, **operands):
        largest.append(max(a.numel(), len(a) * b.shape[-2 if is_linear else -1]))
        return product(a, b, *rest, is_linear=is_linear, **operands)

    monkeypatch.setattr(_loss_operators, "_product", watched)
    arguments = layer(1000)
    with Watch():
        linear_cross_entropy(*arguments, reduction=reduction).sum().backward()
    assert max(largest) == 1000 * DEPTH


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("rows", [32, 33, 64, 80])
def test_the_backward_pass_is_left_no_more_than_pytorchs(rows, is_frozen, layer):
    x, weight, target, _ = layer(rows)
    weight.requires_grad_(not is_frozen)
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        linear_cross_entropy(x, weight, target)
    # PyTorch keeps the logits, and x if the weight trains. Each side also has a few numbers for each row.
    stock = 2 * rows * CLASSES + weight.nbytes + (0 if is_frozen else x.nbytes)
    assert sum(each.nbytes for each in saved.values()) <= stock + 24 * rows


def test_mistakes_are_refused(layer, device):
    x, weight, target, bias = layer(5)
    with pytest.raises(ValueError, match=r"x is \[5, 16\], weight \[16, 301\] and target \[5\]"):
        linear_cross_entropy(x, weight.T, target)
    with pytest.raises(ValueError, match="bias is"):
        linear_cross_entropy(x, weight, target, bias[1:])
    with pytest.raises(ValueError, match="must be mean, sum or none"):
        linear_cross_entropy(x, weight, target, reduction="average")
    with pytest.raises(TypeError, match="one floating type"):
        linear_cross_entropy(x.float(), weight, target)
    with pytest.raises(TypeError, match="int64"):
        linear_cross_entropy(x, weight, target.float())
    # A GPU reports these by an assertion that ends its context.
    for wrong in (CLASSES, -1) if device == "cpu" else ():
        with pytest.raises(IndexError):
            linear_cross_entropy(x, weight, torch.full_like(target, wrong))


def test_autocast_and_a_compiler(layer, device, call):
    def narrowed(function):
        def run(*arguments):
            with torch.autocast(device, torch.bfloat16):
                return function(*arguments)

        return run

    arguments = layer(3, 25, dtype=torch.float32)
    got = with_gradients(lambda *given: call(narrowed(linear_cross_entropy), *given), *arguments)
    want = with_gradients(stock, *map(widened, arguments))
    assert_as_accurate(got[1:], with_gradients(narrowed(stock), *arguments)[1:], want[1:])


def shifted(x, weight, target, bias):
    logits = F.linear(x, weight, bias)[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), target[..., 1:].reshape(-1), reduction="sum")


@pytest.mark.parametrize(("function", "dynamic"), [(stock, False), (stock, True), (shifted, False)])
def test_the_back_end_uses_it_where_the_logits_stay_in_the_graph(function, dynamic, layer):
    assert "loss_early" in check(function, *layer(3, 25), dynamic=dynamic).others(0)


def returns_logits(x, weight, target, bias):
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits, target), logits


def smooths(x, weight, target, bias):
    return F.cross_entropy(F.linear(x, weight, bias), target, label_smoothing=0.1)


@pytest.mark.parametrize("function", [returns_logits, smooths])
def test_the_back_end_leaves_other_losses_alone(function, layer):
    assert "loss_early" not in check(function, *layer(40)).others(0)


@torch.no_grad()
def test_an_input_that_changes_before_the_loss_is_read_as_it_was(layer):
    def overwrites(x, weight, target, bias):
        x = x.clone()
        logits = F.linear(x, weight, bias)
        x.zero_()
        return F.cross_entropy(logits.float(), target)

    arguments = layer(40)
    torch.testing.assert_close(Rewritten(overwrites)(*arguments), overwrites(*arguments), atol=0.02, rtol=0)
