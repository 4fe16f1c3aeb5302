"""The recipes of docs/fine-tuning.md, run as they are written on a tiny Llama."""

import functools
import re
from types import SimpleNamespace

import pytest
import torch

import fastopt
from tests.support import ROOT
from tests.trainer.support import ROWS, WORDS, llama, tokenizer, transformers

pytestmark = [
    pytest.mark.usefixtures("trainer_on_one_gpu"),
    pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true:UserWarning"),
]

PAGE = (ROOT / "docs" / "fine-tuning.md").read_text()
ONE_LINE, ADAPTERS, BY_HAND = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a block after the page's first imports, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("CI", "1")  # or TRL would send telemetry
    for part in (llama(torch.bfloat16), tokenizer()):
        part.save_pretrained("start")

    def run(block, **names):
        names |= {"checkpoint": "start", "data": [{"input_ids": row, "labels": row} for row in ROWS]}
        exec(ONE_LINE.split("\n\n")[0], names)
        exec(block, names)
        return SimpleNamespace(**names)

    return run


def moves_in(folder):
    """Of one matrix. Adam moves a weight with a steady gradient by the rate, which falls over the three steps."""
    models = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (folder, "start"))
    new, old = (model.model.layers[0].mlp.down_proj.weight for model in models)
    return new.dtype, (new.float() - old.float()).abs() / (2e-5 * (1 + 2 / 3 + 1 / 3))


def test_the_one_line_trains_at_the_arguments_rate_in_8_bits_and_saves_that(run):
    result = run(ONE_LINE)
    dtype, moves = moves_in("output")
    assert dtype == torch.bfloat16 and 0.5 < moves.mean() < 1
    assert "exp_avg_codes" in result.trainer.optimizer.state[result.model.model.layers[0].mlp.down_proj.weight]


def test_it_trains_the_adapters_of_peft_config(run, monkeypatch):
    trl, datasets, _ = map(pytest.importorskip, ("trl", "datasets", "peft"))
    monkeypatch.setattr(trl, "SFTConfig", functools.partial(trl.SFTConfig, use_cpu=not torch.cuda.is_available()))
    result = run(
        ADAPTERS, texts=datasets.Dataset.from_dict({"text": [" ".join(WORDS[at] for at in row) for row in ROWS]})
    )
    assert sum(bool(param.any()) for name, param in result.trainer.model.named_parameters() if "lora_B" in name) == 7


def test_the_export_reloads_as_float32_with_all_that_was_learned(run):
    result = run(BY_HAND)
    dtype, moves = moves_in("export")
    assert dtype == torch.float32 and moves.quantile(0.9).item() == pytest.approx(1, rel=0.2)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("export").state_dict()
    torch.testing.assert_close(reloaded, result.weights, rtol=0, atol=0, check_device=False)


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
    table = PAGE.partition("## What fits your GPU")[2]
    rows = [list(map(float, row.split("|"))) for row in re.findall(r"(?m)^\|[^|]*\|([\d. |]+)\|$", table)]
    assert rows == [[round(billions * size) for billions in (1.5, 3, 8, 32)] for size in sizes]
