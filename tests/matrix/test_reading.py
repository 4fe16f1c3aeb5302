"""Output layers and fused projections, on real classes with and without their heads."""

import re

import pytest
import torch
from torch import nn

import fastopt
from tests.matrix.support import language_model
from tests.support import DEVICE, assert_same, give_gradients, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def of_transformers(family, head, **options):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**options))


def of(package, *path, **options):
    built = pytest.importorskip(package)
    return built.create_model(*path, **options) if package == "timm" else getattr(built, *path)(**options)


def headless_resnet():
    model = of("torchvision.models", "resnet18")
    model.fc = nn.Identity()
    return model


def block():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def named(**layers):
    return nn.ModuleDict(layers)


def classifier():
    return named(head=nn.Linear(8, 3), body=block())


ONE = {"num_hidden_layers": 1}
# Each model, the layers with a hidden matrix's kind of weight that take AdamW's step, and the splits.
MODELS = {
    "GPT-2": (lambda: of_transformers("GPT2", "LMHeadModel", **ONE), "lm_head", ["768 × (768 + 768 + 768)"]),
    "GPT-2, bare": (lambda: of_transformers("GPT2", "Model", **ONE), "", ["768 × (768 + 768 + 768)"]),
    "Llama": (lambda: language_model("Llama"), "lm_head", []),
    "Llama, bare": (lambda: language_model("Llama", "Model"), "", []),
    "Llama, a classifier": (lambda: language_model("Llama", "ForSequenceClassification"), "score", []),
    "Phi-3": (lambda: language_model("Phi3", **ONE), "lm_head", ["(32 + 16 + 16) × 32", "(48 + 48) × 32"]),
    "GPT-NeoX": (lambda: language_model("GPTNeoX", "Model"), "", []),
    "CodeGen": (lambda: of_transformers("CodeGen", "Model", n_layer=1), "", []),
    "Mixtral": (lambda: language_model("Mixtral", "Model", **ONE), "", ["(48 + 48) × 32"]),
    "gpt-oss": (lambda: language_model("GptOss", "Model", num_local_experts=4), "", []),
    "BERT": (
        lambda: of_transformers("Bert", "ForPreTraining", **ONE),
        "cls.predictions.decoder cls.seq_relationship",
        [],
    ),
    "BERT, bare": (lambda: of_transformers("Bert", "Model", **ONE), "", []),
    "RoBERTa": (lambda: of_transformers("Roberta", "ForSequenceClassification", **ONE), "classifier.out_proj", []),
    "DistilBERT": (lambda: of_transformers("DistilBert", "ForSequenceClassification"), "classifier", []),
    "T5's encoder": (lambda: of_transformers("T5", "EncoderModel"), "", []),
    "DeiT": (
        lambda: of_transformers("DeiT", "ForImageClassificationWithTeacher", **ONE),
        "cls_classifier distillation_classifier",
        [],
    ),
    "timm's ViT": (lambda: of("timm", "vit_tiny_patch16_224", depth=1), "head", ["(192 + 192 + 192) × 192"]),
    "timm's ViT, bare": (
        lambda: of("timm", "vit_tiny_patch16_224", depth=1, num_classes=0),
        "",
        ["(192 + 192 + 192) × 192"],
    ),
    "timm's MobileNet": (lambda: of("timm", "mobilenetv3_small_100"), "classifier", []),
    "timm's MobileNet, bare": (lambda: of("timm", "mobilenetv3_small_100", num_classes=0), "", []),
    "timm's TinyViT": (lambda: of("timm", "tiny_vit_5m_224"), "head.fc", []),
    "torchvision's ResNet": (lambda: of("torchvision.models", "resnet18"), "fc", []),
    "torchvision's ResNet, bare": (headless_resnet, "", []),
    "torchvision's VGG": (lambda: of("torchvision.models", "vgg11"), "classifier.6", []),
    "torchvision's SqueezeNet": (lambda: of("torchvision.models", "squeezenet1_1"), "classifier.1", []),
    "diffusers' U-Net": (lambda: of("diffusers", "UNet2DConditionModel"), "conv_out", []),
    "diffusers' DiT": (lambda: of("diffusers", "DiTTransformer2DModel", num_layers=1), "proj_out_2", []),
    "torch.nn's encoder": (lambda: nn.TransformerEncoderLayer(8, 2), "", ["(8 + 8 + 8) × 8"]),
    "a head that comes first": (lambda: named(lm_head=nn.Linear(8, 9), body=block()), "lm_head", []),
    "several heads": (lambda: named(heads=nn.ModuleList([block(), block()]), body=block()), "heads.0.2 heads.1.2", []),
    "a vocabulary": (lambda: named(a=nn.Embedding(9, 8), b=nn.Linear(8, 9), c=block()), "b", []),
    "a hidden layer as wide": (lambda: named(a=nn.Embedding(16, 8), b=block(), c=nn.LayerNorm(8)), "", []),
    "a wrapped MLP": (lambda: named(layers=block()), "layers.2", []),
    "a stage of one block": (lambda: named(block3=block()), "", []),
    "a stage with a list of one": (lambda: named(h=nn.ModuleList([named(up=block(), fc=nn.Linear(8, 8))])), "", []),
    "a stage of one layer": (lambda: named(layer=block()), "", []),
    "several models": (lambda: nn.ModuleList([classifier(), classifier()]), "0.head 1.head", []),
    "a name with layer in it": (lambda: named(player=classifier(), critic=classifier()), "player.head critic.head", []),
    "a regressor": (lambda: named(features=block(), regressor=block()), "regressor.2", []),
    "a model beside its loss": (lambda: named(model=block()[:1], loss=block()[:1].append(nn.PReLU())), "model.0", []),
    "a net before another": (lambda: named(net=block(), decoder=block()), "", []),
    "a vocabulary at the end": (
        lambda: named(a=nn.Embedding(9, 8), layers=block().append(nn.Linear(8, 9))),
        "layers.3",
        [],
    ),
    "as wide as a block's inside": (lambda: named(a=nn.Embedding(16, 8), b=block(), c=block()[:1]), "c.0", []),
    "more positions than tokens": (
        lambda: named(tokens=nn.Embedding(9, 8), places=nn.Embedding(99, 8), b=nn.Linear(8, 9), c=block()),
        "b",
        [],
    ),
}


def lines_of(optimizer):
    return [re.split(r"  +", line) for line in optimizer.summary().splitlines()[1:-1]]


@pytest.mark.parametrize("name", MODELS)
def test_the_output_layers_and_splits_are_found(name):
    build, heads, splits = MODELS[name]
    with torch.device("meta"):
        model = build()
    lines = lines_of(fastopt.Muon.for_model(model))
    found = [layer for layer, cls, gets, why, _ in lines if gets == "AdamW" and ("output" in why or "tied" in why)]
    assert [layer for layer in found if isinstance(model.get_submodule(layer), nn.Linear | nn.Conv2d)] == heads.split()
    assert [line[3].partition(" of ")[2] for line in lines if "+" in line[3]] == splits


def methods(optimizer):
    return {line[0]: (line[2], line[3]) for line in lines_of(optimizer)}


def test_the_user_may_name_the_output_layers_or_say_that_there_are_none():
    model = named(first=nn.Linear(8, 8), head=nn.Linear(8, 8))
    assert methods(fastopt.Muon.for_model(model))["head"] == ("AdamW", "the output layer, by its name")
    assert {gets for gets, _ in methods(fastopt.Muon.for_model(model, output_layers=())).values()} == {"Muon"}
    for optimizer in (
        fastopt.Muon.for_model(model, output_layers="first"),
        fastopt.KFAC(model, output_layers=["first"], orthogonalize=True),
    ):
        assert methods(optimizer)["first"] == ("AdamW", "in output_layers") and methods(optimizer)["head"][0] != "AdamW"
    with pytest.raises(ValueError, match="Invalid output_layers entry: 'last'"):
        fastopt.Muon.for_model(model, output_layers="last")
    with pytest.raises(ValueError, match="Pass that model"):
        fastopt.Muon(model.parameters(), output_layers="first")
    with pytest.raises(ValueError, match="only with orthogonalize"):
        fastopt.KFAC(model, output_layers="first")


# The user's groups


def network():
    torch.manual_seed(0)
    layers = named(
        tokens=nn.Embedding(9, 8), attention=nn.MultiheadAttention(8, 2), lstm=nn.LSTM(8, 8), head=nn.Linear(8, 9)
    )
    return layers.to(DEVICE)


def test_with_a_model_each_group_is_split_and_keeps_its_settings():
    model = network()
    first, second = (
        [*model[a].named_parameters(a), *model[b].named_parameters(b)]
        for a, b in (("tokens", "lstm"), ("attention", "head"))
    )
    optimizer = fastopt.Muon([{"params": first, "lr": 0.5, "eps": 1e-3}], weight_decay=0.2, model=model)
    optimizer.add_param_group({"params": iter(second), "weight_decay": 0.3})
    keys = ("use_muon", "lr", "weight_decay", "eps", "adam_eps", "adjust_lr_fn")
    assert [[group["param_names"][0], *map(group.get, keys)] for group in optimizer.param_groups] == [
        ["lstm.weight_ih_l0", True, 0.5, 0.2, 1e-3, 1e-8, "match_rms_adamw"],
        ["tokens.weight", False, 0.5, 0.2, 1e-3, 1e-3, "match_rms_adamw"],
        ["attention.in_proj_weight", True, 1e-3, 0.3, 1e-15, 1e-8, "match_rms_adamw"],
        ["attention.in_proj_bias", False, 1e-3, 0.3, 1e-15, 1e-8, "match_rms_adamw"],
    ]
    told = fastopt.Muon([{"params": model.tokens.parameters(), "use_muon": True}], eps=1e-7, model=model)
    assert [(group["use_muon"], group["eps"]) for group in told.param_groups] == [(True, 1e-7)]


def test_a_frozen_layer_trains_once_it_is_unfrozen_or_moved_to_a_group_of_its_own():
    runs = []
    for way in ("unfrozen", "moved"):
        model = network()
        model.attention.requires_grad_(False), model.tokens.requires_grad_(False)
        optimizer = fastopt.Muon.for_model(model, weight_decay=0)
        give_gradients([*model.lstm.parameters()], 0)
        optimizer.step()
        optimizer.state_dict()
        model.requires_grad_(True), optimizer.state_dict()
        if way == "moved":
            before = snapshot(optimizer)
            with pytest.raises(ValueError, match="more than one parameter group"):
                optimizer.add_param_group({"params": [*model.attention.parameters(), model.lstm.bias_hh_l0]})
            assert_same(snapshot(optimizer), before)
            optimizer.add_param_group({"params": model.tokens.weight})
            optimizer.add_param_group({"params": model.attention.parameters()})
            assert sum(len(group["params"]) for group in optimizer.param_groups) == len(list(model.parameters()))
        give_gradients(list(model.parameters()), 1)
        optimizer.step()
        runs.append(list(model.parameters()))
    assert_same(*runs)
    assert not any(map(torch.equal, runs[0], network().parameters()))


def test_with_a_model_it_goes_on_from_pytorchs_muon():
    (model, twin), rate = (network(), network()), {"lr": 0.1, "eps": 1e-7}
    matrices, twins = ([each.attention.in_proj_weight, each.head.weight] for each in (model, twin))
    theirs, plain = torch.optim.Muon(matrices, **rate), fastopt.Muon(twins, **rate)
    optimizer = fastopt.Muon(matrices, model=model)
    for each, params in ((optimizer, matrices), (plain, twins)):
        each.load_state_dict(theirs.state_dict())
        give_gradients(params, 0)
        each.step()
    assert_same(matrices, twins)


@pytest.mark.parametrize("key", ["algorithm", "kind"])
def test_another_packages_key_for_the_algorithm_is_refused(key):
    with pytest.raises(ValueError, match=f'"{key}".*"use_muon": False'):
        fastopt.Muon([{"params": network().head.parameters(), key: "adamw"}])


# KFAC


def test_orthogonal_kfac_gives_what_it_cannot_precondition_muons_step(backend):
    model, twin = network(), network()
    kfac = fastopt.KFAC(model, lr=0.1, weight_decay=0.1, orthogonalize=True, backend=backend)
    muon = fastopt.Muon(twin.parameters(), lr=0.1, model=twin, backend=backend)
    for step in range(2):
        for each, optimizer in ((model, kfac), (twin, muon)):
            give_gradients(list(each.parameters()), step)
            optimizer.step()
    assert_same(list(model.parameters()), list(twin.parameters()))
    assert [gets for gets, _ in methods(kfac).values()] == ["AdamW", "Muon", "Muon", "Muon", "AdamW"]


def test_it_preconditions_an_output_layer_that_spans_no_vocabulary():
    model = named(tokens=nn.Embedding(9, 8), head=nn.Linear(8, 3), words=nn.Linear(8, 9))
    found = methods(fastopt.KFAC(model, orthogonalize=True))
    assert (found["head"][0], found["words"]) == ("K-FAC", ("AdamW", "the output layer, with an output for each token"))
    assert methods(fastopt.KFAC(model))["words"][0] == "K-FAC"
