"""Real training steps of pretrained models on the tuned path, beside the plain reference.

Without a GPU, `make simulate` runs the kernels on a mock, which checks values and says nothing of speed.
"""

import pytest
import torch
from torch.nn import functional as F

import fastopt
from tests.matrix.support import error_of, language_model
from tests.support import DEVICE, assert_close, clones, exact, needs_gpu, on_a_cpu

STEPS = 2
TEXT = "An optimizer's step does almost no arithmetic, so its time is that of the bytes which it moves."


def downloaded(load):
    try:
        return load()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def distilgpt2():
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    # The mock has no fused attention, and on a GPU transformers would fetch kernels of its own.
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "use_kernels": False}
    model = downloaded(lambda: transformers.AutoModelForCausalLM.from_pretrained(name, **options))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    return model.to(DEVICE), lambda: model(tokens, labels=tokens).loss


def resnet18():
    timm = pytest.importorskip("timm")
    model = downloaded(lambda: timm.create_model("resnet18.a1_in1k", pretrained=True))
    images, labels = torch.randn(4, 3, 64, 64).to(DEVICE), torch.arange(4, device=DEVICE)
    return model.to(DEVICE, memory_format=torch.channels_last), lambda: F.cross_entropy(model(images), labels)


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@needs_gpu
@pytest.mark.kernel
@pytest.mark.parametrize(
    ("build", "cls", "moments"),
    [exhaustive(distilgpt2, fastopt.AdamW, "float32"), (resnet18, fastopt.Lamb, "8bit"),
     exhaustive(distilgpt2, fastopt.Lamb, "float32"), exhaustive(resnet18, fastopt.AdamW, "8bit"),
     exhaustive(resnet18, fastopt.Lamb, "float32"), exhaustive(resnet18, fastopt.AdamW, "float32")],
)  # fmt: skip
def test_a_pretrained_model_trains_as_it_does_on_the_reference(build, cls, moments, record_property):
    model, loss_of = build()
    params, options = list(model.parameters()), {"lr": 1e-3 if cls is fastopt.Lamb else 1e-4, "moments": moments}
    start, twins = clones(params), clones(params)
    optimizer, reference = cls(params, **options, backend="triton"), cls(twins, **options, backend="reference")
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss := loss_of())
        loss.backward()
        for param, twin in zip(params, twins):
            twin.grad = param.grad
        optimizer.step()
        reference.step()
    assert_learned([loss.item() for loss in (*losses, loss_of())], record_property)
    assert_agree(optimizer, reference, start, exact, record_property)


def assert_learned(losses, record_property):
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.98 * losses[0]
    record_property("losses", losses)


def assert_agree(optimizer, reference, start, value_of, record_property):
    params, twins = (each.param_groups[0]["params"] for each in (optimizer, reference))
    worst, strays = 0.0, 0
    for param, twin, first in zip(params, twins, start):
        ours, theirs = value_of(optimizer, param), value_of(reference, twin)
        # Each step may round a weight the other way, by one float32 spacing.
        allowed = STEPS * 2**-23 * theirs.abs() + 1e-5 * (theirs - first).abs().max()
        strays += (~((ours - theirs).abs() <= allowed)).sum().item()
        worst = max(worst, ((ours - theirs).norm() / (theirs - first).norm()).item())
    # A code too may be rounded the other way, where the arithmetic differs in its last bit.
    coded = sum(param.numel() for param in params if "exp_avg_codes" in optimizer.state[param])
    assert strays <= 1e-4 * coded and worst < 1e-3 and bool(coded) == (optimizer.moments == "8bit")
    record_property("elements that differ", strays)
    record_property("difference over distance moved", worst)


@pytest.mark.usefixtures("trainer_on_one_gpu")
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("compiled", marks=[on_a_cpu, pytest.mark.slow]),
        pytest.param("triton", marks=[needs_gpu, pytest.mark.kernel]),
    ],
)
def test_distilgpt2_fine_tunes_through_trainer_with_clipping_the_average_and_8_bits(backend, tmp_path, record_property):
    (model, loss_of), transformers = distilgpt2(), pytest.importorskip("transformers")
    tokens = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(TEXT).input_ids
    params, options = list(model.parameters()), {"lr": 1e-4, "max_grad_norm": 1.0, "ema_decay": 0.5, "moments": "8bit"}
    start, twins, before = clones(params), clones(params), loss_of().item()
    optimizer = fastopt.AdamW(params, **options, backend=backend)
    reference = fastopt.AdamW(twins, **options, backend="reference")

    def take_the_same_step(*_):
        for param, twin in zip(params, twins):
            twin.grad = param.grad
        reference.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"]
        reference.step()

    optimizer.register_step_pre_hook(take_the_same_step)
    settings = {"max_steps": STEPS, "max_grad_norm": 0, "save_strategy": "no", "dataloader_pin_memory": False}
    arguments, data = transformers.TrainingArguments(tmp_path, **settings), [{"input_ids": tokens, "labels": tokens}]
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()

    model.eval()
    assert_learned([before, loss_of().item()], record_property)
    assert optimizer.grad_norm > 1
    assert_close(optimizer.grad_norm, reference.grad_norm)
    for value_of in (exact, lambda own, param: own.state[param]["ema"]):
        assert_agree(optimizer, reference, start, value_of, record_property)


@needs_gpu
@pytest.mark.kernel
def test_a_small_llama_takes_muons_steps_as_it_does_on_the_reference(record_property):
    """Real gradients have a low rank, at which float16 costs the iteration more than at a full one."""
    model, twin = (language_model("Llama", attn_implementation="eager").to(DEVICE, torch.bfloat16) for _ in range(2))
    tokens, start = torch.randint(64, (8, 16)).to(DEVICE), clones(model.parameters())
    options = {"lr": 0.01, "max_grad_norm": 1.0}
    optimizer = fastopt.Muon.for_model(model, **options, backend="triton")
    reference = fastopt.Muon.for_model(twin, **options, backend="reference")
    (loss := model(tokens, labels=tokens).loss).backward()
    for param, other in zip(model.parameters(), twin.parameters()):
        other.grad = param.grad
    optimizer.step(), reference.step()
    assert model(tokens, labels=tokens).loss < 0.98 * loss
    errors = [
        error_of(exact(optimizer, param) - first, (exact(reference, other) - first).double())
        for param, other, first in zip(model.parameters(), twin.parameters(), start)
    ]
    assert max(errors) < 0.02
    record_property("difference over distance moved", max(errors))
