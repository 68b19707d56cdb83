import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from warploom.torch import accelerate
from warploom.torch._modules import linear

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "gelu-tanh(c_fc) -> c_proj -> dropout": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "silu(gate_proj) * up_proj -> down_proj": transformers.LlamaConfig(
        **SIZES, intermediate_size=48, mlp_bias=True, tie_word_embeddings=True
    ),
    "silu(gate_up_proj[0]) * gate_up_proj[1] -> down_proj": transformers.Phi3Config(
        **SIZES,
        intermediate_size=48,
        tie_word_embeddings=True,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
    ),
}


@pytest.fixture(params=CONFIGS, ids=["gpt2", "llama", "phi3"])
def models(request, device):
    """A stock model, an accelerated copy with its report, the MLP that it should find, and an input."""
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]).to(device).eval()
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    model = copy.deepcopy(stock)
    return stock, model, accelerate(model), request.param, torch.randint(50, (2, 7), device=device)


class Operators(TorchDispatchMode):
    """Records the operators that run."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def test_logits_match_with_no_stock_product_or_activation_left(models):
    stock, model, report, mlp, tokens = models
    assert list(report.fused.values()) == [mlp] * 2 and not report.skipped
    assert "lm_head" in report.replaced and "MLPs fused: 2" in str(report)
    with torch.no_grad():
        assert_close(model(tokens).logits, stock(tokens).logits)
        with Operators() as operators:
            model(tokens)
    assert "matmul" in operators.names
    assert not operators.names & {"mm", "addmm", "silu", "tanh"}
    assert ("product" in operators.names) == ("* up_proj" in mlp)


def test_training_gives_the_stock_gradients_with_no_kernel_for_an_activation_or_its_slope(models):
    stock, model, *_, tokens = models
    for each in (stock, model):
        with Operators() as operators:
            each(tokens, labels=tokens).loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])
    assert not operators.names & {
        "mm",
        "addmm",
        "silu",
        "silu_backward",
        "tanh",
        "tanh_backward",
        "gelu_backward",
    }


def test_layers_that_the_host_would_bound_are_trained_by_pytorch(models, device, monkeypatch):
    stock, model, *_, tokens = models
    monkeypatch.setitem(linear.SHORTEST_RECORDED, device, 2**36)
    for each in (stock, model):
        with Operators() as operators:
            each(tokens, labels=tokens).loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])
    assert "mm" in operators.names and not operators.names & {"matmul", "product"}
    with torch.no_grad(), Operators() as operators:
        model(tokens)
    assert not operators.names & {"mm", "addmm"}


def test_a_layer_that_is_left_to_pytorch_follows_a_patch(device, monkeypatch):
    layer, x = nn.Linear(4, 3, device=device), torch.ones(2, 4, device=device, requires_grad=True)
    want = layer(x)
    accelerate(layer)
    monkeypatch.setitem(linear.SHORTEST_RECORDED, device, 2**36)
    assert torch.equal(layer(x), want) and torch.equal(layer(input=x), want)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, input: input * 2)
    assert torch.equal(layer(x), x * 2)


def test_an_mlp_that_is_left_to_pytorch_records_no_more_nodes_and_still_calls_hooks(
    models, device, monkeypatch
):
    def nodes(y):
        seen, remaining = set(), [y.grad_fn]
        while remaining:
            if (node := remaining.pop()) and node not in seen:
                seen.add(node)
                remaining += [each for each, _ in node.next_functions]
        return len(seen)

    stock, model, report, *_ = models
    monkeypatch.setitem(linear.SHORTEST_RECORDED, device, 2**36)
    theirs, ours = (each.get_submodule(next(iter(report.fused))) for each in (stock, model))
    x, shapes = torch.randn(2, 7, stock.config.hidden_size, device=device, requires_grad=True), []
    assert_close(ours(x), theirs(x))
    assert nodes(ours(x)) < nodes(theirs(x))
    for child in ours.children():
        with child.register_forward_hook(lambda _, inputs, y: shapes.append(y.shape[:2])):
            assert_close(ours(x), theirs(x))
    assert shapes == [(2, 7)] * len([*ours.children()])


@pytest.mark.parametrize(("trains", "batch_invariant"), [(False, False), (True, False), (True, True)])
def test_a_compiler_sees_the_stock_layer_in_plain_training(trains, batch_invariant):
    layer, graphs = nn.Linear(4, 4), []
    accelerate(layer, batch_invariant=batch_invariant)
    torch.compiler.reset()
    with torch.set_grad_enabled(trains):
        torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
            torch.ones(4)
        )
    assert ("warploom" in graphs[0].code) == (batch_invariant or not trains)


def test_the_state_dict_its_memory_and_its_ties_stay(models):
    stock, *_ = models
    before = {name: (value.data_ptr(), value.clone()) for name, value in stock.state_dict().items()}
    assert accelerate(stock) == accelerate(stock)
    assert_close({name: (value.data_ptr(), value) for name, value in stock.state_dict().items()}, before)
    assert stock.lm_head.weight is stock.get_input_embeddings().weight


def test_an_accelerated_model_can_be_copied_pickled_and_compiled(models):
    stock, model, *_, tokens = models
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for other in [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled]:
            assert "WarploomLinear" in repr(other)
            assert_close(other(tokens).logits, stock(tokens).logits)


class Lookalike(nn.Module):
    """Has the children of Llama's MLP."""

    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(4, 4) for _ in range(3))
        self.act_fn = nn.SiLU()
        self.scale = None


def lookalike(forward):
    return type("Mlp", (Lookalike,), {"forward": forward})()


def halves(m, x):
    gate, up = m.gate_proj(x).chunk(2, -1)
    return m.act_fn(gate) * up


def keeps_its_input(m, x):
    m.last_input = x
    return m.act_fn(m.gate_proj(x))


@pytest.mark.parametrize(
    ("forward", "fused"),
    [
        (
            lambda m, x: m.down_proj(m.gate_proj(x) * m.act_fn(m.up_proj(x))),
            "silu(up_proj) * gate_proj -> down_proj",
        ),
        (lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=0.1)) * m.up_proj(x)), None),
        (lambda m, x: m.act_fn(m.gate_proj(x)) * m.up_proj(m.down_proj(x)), None),
        (lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x))) + x, None),
        (lambda m, x: m.act_fn(m.gate_proj(x)) * 2, None),
        (lambda m, x: (m.act_fn(m.gate_proj(x)), x), None),
        (lambda m, x: m.act_fn(m.gate_proj(x if m.training else m.up_proj(x))), None),
        (lambda m, x: m.act_fn(m.gate_proj(x if x.sum() > 0 else -x)), None),
        (lambda m, x: m.act_fn(m.gate_proj(2 * x if torch.is_tensor(x) else x)), None),
        (lambda m, x: m.act_fn(m.gate_proj(2 * x if x.dtype is torch.float32 else x)), None),
        (lambda m, x: m.act_fn(m.gate_proj(x if m.scale is None else x * m.scale)), None),
        (lambda m, x: None if x is None else m.act_fn(m.gate_proj(x)), None),
        (keeps_its_input, None),
        (halves, "silu(gate_proj[0]) * gate_proj[1]"),
        (lambda m, x: m.act_fn((z := m.gate_proj(x).chunk(2, -1))[0]) * z[0], None),
        (lambda m, x: m.act_fn((z := m.gate_proj(x).chunk(2, 0))[0]) * z[1], None),
        (lambda m, x: m.act_fn((z := m.gate_proj(x).chunk(4, -1))[0]) * z[1], None),
        (lambda m, x: m.act_fn(m.gate_proj(x).chunk(2, -1)[0]) * m.up_proj(x).chunk(2, -1)[1], None),
    ],
)
def test_an_mlp_is_fused_by_what_it_computes_and_not_by_its_names(forward, fused):
    module, x = lookalike(forward), torch.randn(3, 4)
    want = module(x)
    assert accelerate(module).fused.get("") == fused
    assert getattr(module, "last_input", x) is x
    with torch.no_grad():
        assert_close(module(x), want)


def test_later_hooks_and_new_children_see_the_stock_computation():
    mlp, x, seen = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), torch.randn(5, 4), []
    first = mlp[0](x)
    assert accelerate(mlp).fused == {"": "relu(0) -> 2"}
    with mlp[0].register_forward_hook(lambda module, inputs, output: seen.append(output)):
        mlp(x)
    assert_close(seen, [first])
    assert_close(mlp[:2](x), first.relu())
    mlp[1] = nn.Tanh()
    assert_close(mlp(x), mlp[2](first.tanh()))


def test_a_child_with_two_names_may_be_replaced_under_either():
    twice, x = nn.Identity(), torch.randn(3, 4)
    mlp = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), twice, twice)
    want = mlp(x).softmax(-1)
    accelerate(mlp)
    mlp[3] = nn.Softmax(-1)
    assert_close(mlp(x), want)


def test_a_switch_may_be_any_truth_value():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    want = layer(x)
    accelerate(layer, constant_weights=None, batch_invariant=1)
    assert_close(layer(x), want)


def gated():
    return lookalike(lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x)))


@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "act_fn"])
@torch.no_grad()
def test_a_forward_that_is_replaced_later_is_called(child):
    stock, x = gated(), torch.randn(3, 4)
    model = copy.deepcopy(stock)
    assert accelerate(model).fused
    for each in (stock, model):
        getattr(each, child).forward = lambda x: 2 * x
    assert_close(model(x), stock(x))


@torch.no_grad()
def test_a_hook_on_every_module_sees_the_stock_computation():
    stock, x, seen = gated(), torch.randn(3, 4), []
    model = copy.deepcopy(stock)
    accelerate(model)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: seen.append(output)):
        stock(x), model(x=x), model(x)
    assert_close(seen[5:], 2 * seen[:5])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_an_mlp_can_be_mapped_over_a_batch():
    model, x = gated(), torch.randn(3, 4)
    want = model(x)
    accelerate(model)
    assert_close(torch.vmap(model)(x), want)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_exported_mlp_is_saved_and_serves_other_numbers_of_rows(quantize, tmp_path):
    model, x = gated(), torch.randn(5, 4)
    accelerate(model, quantize=quantize)
    with torch.no_grad():
        program = torch.export.export(model, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, tmp_path / "mlp.pt2")
    assert_close(torch.export.load(tmp_path / "mlp.pt2").module()(x), model(x))


class Foreign(torch.Tensor):
    """Stands for another quantisation library's weight."""


def test_layers_that_might_compute_something_else_are_reported_and_left_alone():
    foreign, complex_layer = nn.Linear(4, 4), nn.Linear(4, 4, dtype=torch.cfloat)
    foreign.weight = nn.Parameter(foreign.weight.detach().as_subclass(Foreign))
    model = nn.Sequential(
        nn.MultiheadAttention(4, 2, add_zero_attn=True), foreign, complex_layer, nn.LazyLinear(4)
    )
    report = accelerate(model, quantize="int8")
    causes = {"0": "add_zero_attn", "1": "Foreign", "2": "complex", "3": "subclass"}
    assert not report.replaced and all(cause in report.skipped[name] for name, cause in causes.items())
    assert report.left["0.out_proj.weight"] == report.left["0.in_proj_weight"] == report.skipped["0"]


def test_the_report_accounts_for_every_matrix_that_is_left():
    layers = {"table": nn.Embedding(2**12, 64), "tied": nn.Linear(64, 2**12), "conv": nn.Conv2d(4, 4, 3)}
    model = nn.ModuleDict(
        {**layers, "plain": nn.Linear(64, 4), "lm_head": nn.Linear(64, 4), "norm": nn.LayerNorm(4)}
    )
    assert [*accelerate(model).left] == ["table.weight", "conv.weight"]
    model.tied.weight = model.table.weight
    report = accelerate(model, quantize="int4")
    causes = {"tied.weight": "tied", "lm_head.weight": "keep", "conv.weight": "Conv2d"}
    assert report.left.keys() == causes.keys() and all(causes[name] in report.left[name] for name in causes)
    assert "weights left: 1 of 1.0 MiB, such as tied.weight: not quantised" in str(report)


def test_a_refusal_names_the_layer_and_leaves_the_model_as_it_was():
    model = gated()
    model.down_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"cannot quantise down_proj: .*NaN"):
        accelerate(model, quantize="int4")
    with pytest.raises(ValueError, match="keep has 'down'"):
        accelerate(model, quantize="int4", keep=["down"])
    assert type(model.gate_proj) is nn.Linear and model.gate_proj.weight.shape == (4, 4)
    assert accelerate(model, quantize="int4", keep=["down_proj"]).quantized == ["gate_proj", "up_proj"]
    with pytest.raises(ValueError, match="gate_proj is quantised already"):
        accelerate(model, quantize="int8")


def test_a_state_dict_of_another_format_is_refused_and_harms_nothing():
    model, other, x = nn.Linear(64, 4, bias=False), nn.Linear(64, 4, bias=False), torch.randn(64)
    accelerate(model, quantize="int4")
    accelerate(other, quantize="int8")
    before = model(x)
    with pytest.raises(RuntimeError, match="size mismatch for weight_data"):
        model.load_state_dict(other.state_dict())
    assert_close(model(x), before)


def test_a_state_dict_of_another_shape_but_as_many_bytes_is_refused():
    model, other = nn.Linear(128, 256, bias=False), nn.Linear(256, 128, bias=False)
    for layer in (model, other):
        accelerate(layer, quantize="int4")
    with pytest.raises(RuntimeError, match=r"size mismatch for weight: \(128, 256\)"):
        model.load_state_dict(other.state_dict())
    assert model.weight.shape == (256, 128)
