"""The recipes of docs/fine-tuning.md, run as they are written on a tiny Llama, and the traps that they avoid."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fastopt
from tests.support import ROOT

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = [
    pytest.mark.usefixtures("trainer_on_one_gpu"),
    pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true:UserWarning"),
]

PAGE = (ROOT / "docs" / "fine-tuning.md").read_text()
BLOCKS = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
TRAINER, BUILT_BY_TRAINER, CLIPPING, EXPORT, SFT, LORA, OTHER_OPTIMIZERS, PEFT_CONFIG = BLOCKS
WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
ROWS = [[2 + (start + place) % 14 for place in range(8)] for start in range(24)]  # three batches


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    tokenizers, folder = pytest.importorskip("tokenizers"), tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    """Runs blocks after the page's first imports, and returns their variables and the first step's settings."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CI", "1")  # or TRL would send telemetry
    steps, names = [], {"checkpoint": checkpoint, "data": [{"input_ids": row, "labels": row} for row in ROWS]}
    exec(TRAINER.split("\n\n")[0], names)

    def run(*blocks):
        if any("trl" in block for block in blocks):
            trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
            names["texts"] = datasets.Dataset.from_dict({"text": [" ".join(WORDS[at] for at in row) for row in ROWS]})
            monkeypatch.setattr(
                trl, "SFTConfig", functools.partial(trl.SFTConfig, use_cpu=not torch.cuda.is_available())
            )
        if any("peft" in block for block in blocks):
            pytest.importorskip("peft")
        for block in blocks:
            exec(block, names)
        return SimpleNamespace(**names, first_step=steps[0])

    with register_optimizer_step_pre_hook(lambda optimizer, *_: steps.append(dict(optimizer.param_groups[0]))):
        yield run


def edited(block, old, new):
    assert block.count(old) == 1
    return block.replace(old, new)


def weights_in(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()


def exported(result):
    weights = result.trainer.optimizer.optimizer.float32_state_dict(result.model)
    return {name: weight.cpu() for name, weight in weights.items()}


def assert_trained_at(rate, result):
    """Adam moves a weight with a steady gradient by the rate, which falls linearly over the three steps."""
    name = "model.layers.0.mlp.down_proj.weight"
    moved = exported(result)[name] - weights_in(result.checkpoint)[name].float()
    assert result.first_step["lr"] == rate
    assert moved.abs().quantile(0.9).item() == pytest.approx(rate * (1 + 2 / 3 + 1 / 3), rel=0.2)


def adapters_that_moved(model):
    """Of a Llama block's seven. Each B starts at zero."""
    return sum(bool(param.any()) for name, param in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("block", [TRAINER, SFT], ids=["Trainer", "SFTTrainer"])
def test_full_fine_tuning_has_the_optimizers_rate_and_format(block, run):
    result = run(edited(block, "num_train_epochs=1", "num_train_epochs=1, learning_rate=0.1"))
    assert_trained_at(2e-5, result)
    state = result.optimizer.state[result.model.model.layers[0].mlp.down_proj.weight]
    assert torch.int8 in {value.dtype for value in state.values()}


def test_trainer_keeps_its_rate_and_betas_from_an_optimizer_that_it_builds(run):
    result = run(edited(BUILT_BY_TRAINER, "(fastopt.AdamW, keywords)", "(fastopt.AdamW, {})"))
    assert_trained_at(1e-3, result)
    assert result.first_step["betas"] == (0.9, 0.999)


def test_the_recipe_hands_them_over(run):
    result = run(BUILT_BY_TRAINER)
    assert_trained_at(2e-5, result)
    assert result.first_step["betas"] == (0.9, 0.95)
    assert [group["weight_decay"] for group in result.trainer.optimizer.param_groups] == [0.1, 0]


def test_the_step_clips_and_trainer_does_not(run):
    result = run(edited(CLIPPING, "num_train_epochs=1", "max_steps=1"))
    moments = torch.cat([state["exp_avg"].flatten() for state in result.optimizer.state.values()])
    assert result.optimizer.grad_norm > 1.2
    assert moments.norm().item() == pytest.approx((1 - 0.9) * 1.0, rel=1e-3)


@pytest.mark.parametrize("block", [TRAINER, BUILT_BY_TRAINER, SFT], ids=["Trainer", "built by Trainer", "SFTTrainer"])
def test_the_export_is_inside_the_wrapper_and_reloads_only_as_float32(block, run):
    result = run(block, EXPORT)
    assert not hasattr(result.trainer.optimizer, "float32_state_dict")
    export = exported(result)
    torch.testing.assert_close(result.reloaded.state_dict(), export, rtol=0, atol=0)
    result.trainer.save_model("saved")
    for rounded in (weights_in("export"), weights_in("saved", dtype=torch.float32)):
        assert not any(torch.equal(rounded[name].float(), export[name]) for name in export)
    assert {weight.dtype for weight in weights_in("export").values()} == {torch.bfloat16}


def optimizer_line(block):
    return re.search(r"optimizer = fastopt.*", block)[0]


each_optimizer = pytest.mark.parametrize(
    "line", [optimizer_line(LORA), *OTHER_OPTIMIZERS.splitlines()], ids=["AdamW", "Muon", "KFAC"]
)


@each_optimizer
def test_lora_trains_and_saves_the_adapters_alone(line, run):
    result = run(edited(LORA, optimizer_line(LORA), line))
    assert result.first_step["lr"] == 2e-4 and adapters_that_moved(result.model) == 7
    assert {param.dtype for param in result.model.parameters() if param.requires_grad} == {torch.float32}
    base = transformers.AutoModelForCausalLM.from_pretrained(result.checkpoint)
    reloaded = type(result.model).from_pretrained(base, "adapters")
    torch.testing.assert_close(reloaded.state_dict(), result.model.cpu().state_dict(), rtol=0, atol=0)


def test_sft_trainer_takes_a_model_that_has_its_adapters(run):
    start, _ = LORA.split("arguments =")
    assert adapters_that_moved(run(start + re.sub(r"(?m)^(model|optimizer) = .*", "", SFT)).model) == 7


@each_optimizer
def test_an_optimizer_from_before_peft_config_trains_nothing(line, run):
    block = edited(PEFT_CONFIG, f"trainer.{optimizer_line(PEFT_CONFIG)}", "")
    block = edited(block, "trainer = SFT", f"{line}\ntrainer = SFT")
    block = edited(block, "peft_config=lora", "peft_config=lora, optimizers=(optimizer, None)")
    if "AdamW" in line:
        assert adapters_that_moved(run(block).trainer.model) == 0
    else:
        with pytest.raises(RuntimeError, match="would train nothing"):
            run(block)


@pytest.mark.parametrize("call", [None, *re.findall(r"`(fastopt\.[\w.]+\(trainer\.model.*?)`", PAGE)])
def test_an_optimizer_from_after_peft_config_trains_the_adapters(call, run):
    result = run(edited(PEFT_CONFIG, optimizer_line(PEFT_CONFIG), f"optimizer = {call}") if call else PEFT_CONFIG)
    assert result.first_step["lr"] == 2e-4 and adapters_that_moved(result.trainer.model) == 7


def bytes_a_parameter(dtype, **options):
    weight = torch.nn.Parameter(torch.ones(256, 256, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    optimizer = fastopt.AdamW([weight], **options)
    optimizer.step()
    return round(sum(each.nbytes for each in (weight, weight.grad, *optimizer.state[weight].values())) / 256**2, 2)


def test_the_estimates_follow_from_the_tensors_that_a_step_leaves():
    formats = [{}, {"moments": "8bit"}, {"moments": "8bit", "compensate": "stochastic"}]
    full = bytes_a_parameter(torch.float32)
    sizes = [full, *(bytes_a_parameter(torch.bfloat16, **options) for options in formats), 2 + full / 100]
    rows = [list(map(float, row.split("|"))) for row in re.findall(r"(?m)^\|[^|]*\|([\d. |]+)\|$", PAGE)]
    assert rows[:5] == [[round(billions * size) for billions in (1.5, 3, 8, 32)] for size in sizes]
    assert rows[5:] == [[round(gigabytes / size, 1) for gigabytes in (16, 24, 48, 80)] for size in sizes]
