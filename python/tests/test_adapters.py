"""What peft may train, adapt and merge in a quantised model. Whatever it may not is refused, with nothing lost."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from warploom.torch import accelerate

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 48, "pad_token_id": 0}
TOKENS = torch.arange(1, 15).view(2, 7)


def classifier(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize(("family", "head"), [("llama", "score"), ("roberta", "classifier.out_proj")])
def test_a_classifier_s_head_stays_plain_and_trains(family, head):
    model = classifier(family)
    report = accelerate(nn.Sequential(model), quantize="int8")
    assert report.quantized and all(
        name.startswith(f"0.{model.base_model_prefix}.") for name in report.quantized
    )
    assert "head" in report.left[f"0.{head}.weight"]
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    tuned(TOKENS, labels=torch.tensor([0, 1])).loss.backward()
    top, _, rest = f"{head}.weight".partition(".")
    assert model.get_parameter(f"{top}.modules_to_save.default.{rest}").grad.any()


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_a_state_dict_with_a_quantised_head_as_the_first_release_made_it_loads(assign):
    old, new = classifier(), classifier()
    nn.init.normal_(old.score.weight)
    accelerate(old, quantize="int8", keep=[])
    accelerate(new, quantize="int8")
    new.load_state_dict(state := old.state_dict(), assign=assign)
    assert "score.weight_data" in state
    assert_close(new(TOKENS).logits, old(TOKENS).logits)


@pytest.mark.parametrize(
    "train",
    [
        lambda model: model.score.requires_grad_(),
        lambda model: model.score.weight.requires_grad_(),
        lambda model: setattr(model.score.weight, "requires_grad", True),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")),
        lambda model: peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["mlp"])),
    ],
)
def test_a_quantised_weight_refuses_to_be_trained(train):
    accelerate(model := classifier(), quantize="int8", keep=[])
    model.score.requires_grad_(False).weight.requires_grad = False
    with pytest.raises(NotImplementedError, match="cannot be trained"):
        train(model)


def test_peft_may_be_imported_after_the_model_is_quantised():
    program = """
import importlib.util, sys, torch, warploom.torch
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 2))
warploom.torch.accelerate(model, quantize="int8")
assert importlib.util.find_spec("peft") and "peft" not in sys.modules
import peft
peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["1"]))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "cannot be trained" in run.stderr


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@torch.no_grad()
def test_a_merge_is_refused_before_it_changes_anything(merge):
    accelerate(model := classifier(), quantize="int8", keep=["q_proj", "score"])
    configs = [
        peft.LoraConfig(target_modules=x, init_lora_weights=False) for x in (["q_proj", "v_proj"], ["q_proj"])
    ]
    tuned = peft.get_peft_model(model, configs[0])
    tuned.add_adapter("plain", configs[1])
    before = copy.deepcopy(tuned.state_dict())
    with pytest.raises(NotImplementedError, match=r"v_proj .* merge adapters into it, before"):
        getattr(tuned, merge)()
    assert_close(tuned.state_dict(), before, rtol=0, atol=0)

    tuned.set_adapter("plain")
    want = tuned(TOKENS).logits
    getattr(tuned, merge)(adapter_names=["plain"])
    assert_close(model(TOKENS).logits, want)


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_adapters_that_start_from_a_part_of_the_weights_are_refused_before_they_take_any(method):
    accelerate(model := classifier(), quantize="int8", keep=["q_proj", "score"])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NotImplementedError, match=r"v_proj.* cannot be changed"):
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=method))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=method, target_modules=["q_proj"]))
