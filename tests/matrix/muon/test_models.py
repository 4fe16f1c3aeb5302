"""`Muon.for_model` on the real classes of transformers, timm and PEFT."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import fastopt
from tests.matrix.support import language_model
from tests.support import DEVICE, assert_same, give_gradients


def timms(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


def prompted():
    peft = pytest.importorskip("peft")
    config = peft.PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2, encoder_hidden_size=8)
    return peft.get_peft_model(language_model("Llama", "ForSequenceClassification"), config)


def vit():
    return timms("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=5)


def mlp():
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))


# Each model, and patterns for the names of the parameters that are one matrix, and of those that are stacks.
MODELS = {
    "GPT-2": (lambda: language_model("GPT2", "LMHeadModel"), r"c_(attn|proj|fc)\.weight", "^$"),
    "Llama": (lambda: language_model("Llama"), r"_proj\.weight", "^$"),
    "a classifier": (lambda: language_model("Llama", "ForSequenceClassification"), r"_proj\.weight", "^$"),
    "Mixtral": (lambda: language_model("Mixtral", num_local_experts=3), r"attn.*weight", r"experts\."),
    "gpt-oss": (lambda: language_model("GptOss", num_local_experts=4), r"attn.*proj\.weight", r"experts.*proj$"),
    "ViT": (vit, r"(qkv|proj|fc1|fc2)\.weight", "^$"),
    "ResNet": (lambda: timms("test_resnet"), r"(conv\d(\.[036])?|downsample\.1)\.weight", "^$"),
    "LoRA": (lambda: adapted(language_model("Llama"), target_modules=["q_proj", "lm_head"]), "q_proj.lora", "^$"),
    "LoRA on a last layer": (lambda: adapted(mlp(), target_modules=["1", "3"]), r"\.1\.lora", "^$"),
    "a prompt encoder": (prompted, r"mlp_head.*weight", "^$"),
    "a head after timm's": (lambda: nn.Sequential(vit(), nn.Linear(5, 2)), r"(qkv|proj|fc1|fc2)\.weight", "^$"),
    "torch.nn": (lambda: nn.TransformerEncoderLayer(8, 2, 16), r"in_proj_weight|(out_proj|linear\d)\.weight", "^$"),
    "compiled": (lambda: torch.compile(nn.DataParallel(language_model("Llama"))), r"_proj\.weight", "^$"),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def settings_by_name(model, optimizer):
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    return {name: groups[param] for name, param in model.named_parameters() if param in groups}


def assert_routes(model, optimizer, matrices, stacks):
    found = settings_by_name(model, optimizer)
    assert set(found) == {name for name, _ in model.named_parameters()}
    for name, group in found.items():
        if not model.get_parameter(name).requires_grad:
            continue
        expected = "flatten" if re.search(matrices, name) else "batch" if re.search(stacks, name) else None
        assert (name, group["matrices"], group["use_muon"]) == (name, expected, expected is not None)
        assert (group["adjust_lr_fn"], group["eps"]) == ("match_rms_adamw", 1e-15)
        assert group["weight_decay"] == 0 or model.get_parameter(name).dim() > 1


@pytest.mark.parametrize("name", MODELS)
def test_each_parameter_takes_the_right_step(name):
    build, matrices, stacks = MODELS[name]
    optimizer = fastopt.Muon.for_model(model := build())
    assert_routes(model, optimizer, matrices, stacks)
    give_gradients([param for param in model.parameters() if param.requires_grad], 0)
    optimizer.step()
    held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    assert optimizer.summary().splitlines()[-1].endswith(f" {held:,}")


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = language_model("Llama", tie_word_embeddings=True)
    assert_routes(model, fastopt.Muon.for_model(model), r"_proj\.weight", "^$")


def test_the_summary_says_what_each_layer_gets_and_why():
    layers = {"embed": nn.Embedding(9, 8), "tied": nn.Linear(8, 9, bias=False), "conv": nn.Conv1d(8, 4, 3)}
    layers |= {"depthwise": nn.Conv1d(4, 4, 3, groups=4), "rnn": nn.RNNCell(2, 2, False), "kept": nn.Linear(2, 2)}
    model = nn.ModuleDict(layers | {"frozen": nn.Linear(2, 2).requires_grad_(False), "head": nn.Linear(2, 1)})
    model.tied.weight = model.embed.weight
    optimizer = fastopt.Muon.for_model(model, skip_layers="kept")
    assert [re.split(r"  +", line) for line in optimizer.summary().splitlines()[1:]] == [
        ["embed", "Embedding", "AdamW", "an embedding", "580"],
        ["tied", "Linear", "AdamW", "a tied weight", "0"],
        ["conv", "Conv1d", "Muon", "a matrix of 4 × 24", "420"],
        ["depthwise", "Conv1d", "AdamW", "a grouped convolution", "136"],
        ["rnn", "RNNCell", "Muon", "a matrix of 2 × 2", "32"],
        ["kept", "Linear", "AdamW", "in skip_layers", "56"],
        ["frozen", "Linear", "nothing", "frozen", "0"],
        ["head", "Linear", "AdamW", "the output layer, by its name", "32"],
        ["total", "2 layers get Muon", "1,256"],
    ]
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert re.search(r"group 0, 0 +Muon +a matrix of 4 × 24 +384\n(.|\n)* 1,256$", twin.summary())


def test_what_cannot_be_sorted_is_refused():
    for given, error, message in [
        (mlp().parameters(), TypeError, "takes the model"),
        (mlp().requires_grad_(False), ValueError, "no parameter that requires"),
        (nn.LazyLinear(3), ValueError, "Run it once"),
    ]:
        with pytest.raises(error, match=message):
            fastopt.Muon.for_model(given)
    with pytest.raises(ValueError, match="skip_layers"):
        fastopt.Muon.for_model(mlp(), skip_layers=["head"])


def test_a_model_without_hidden_matrices_is_warned_of():
    model = mlp()
    model[1] = torch.compile(nn.Sequential(model[1]))
    with pytest.warns(UserWarning, match="no hidden matrix"):
        fastopt.Muon.for_model(model, skip_layers="1.0")


def test_adapters_that_come_after_the_optimizer_are_refused():
    optimizer = fastopt.Muon.for_model(model := mlp())
    optimizer.step()
    adapted(model, target_modules=["1"])(torch.arange(9)).sum().backward()
    with pytest.raises(RuntimeError, match=r"train nothing.*peft_config"):
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"layer_decay": 0.5}])
def test_timms_factory_sorts_the_layers_within_its_own_groups(options):
    factory, model = pytest.importorskip("timm.optim").create_optimizer_v2, vit()
    fastopt.register_with_timm()
    optimizer = factory(model, "fastmuon", lr=0.01, weight_decay=0.05, momentum=0.8, **options)
    assert type(optimizer) is fastopt.Muon
    assert_routes(model, optimizer, *MODELS["ViT"][1:])
    found = settings_by_name(model, optimizer)
    assert [found[name]["weight_decay"] for name in ("pos_embed", "head.weight")] == [0, 0.05]
    assert {group["momentum"] for group in optimizer.param_groups} == {0.8}
    assert type(factory(mlp().parameters(), "fastmuon")) is fastopt.Muon


@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_a_small_llama_trains_and_resumes_through_trainer(tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    rows = [{"input_ids": (row := torch.arange(start, start + 16) * 5 % 64), "labels": row} for start in range(64)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=16, save_steps=10, logging_steps=4, max_grad_norm=0, report_to=[], disable_tqdm=True,
        dataloader_pin_memory=False,
    )  # fmt: skip
    runs = []
    for resume in (None, str(tmp_path / "checkpoint-10")):
        model = language_model("Llama").to(DEVICE)
        optimizer = fastopt.Muon.for_model(model, lr=0.02, max_grad_norm=1.0)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
        trainer.train(resume_from_checkpoint=resume)
        runs.append(list(model.parameters()))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.5 * losses[0]
    assert_same(*runs)
