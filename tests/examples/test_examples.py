"""Each example, at settings that take seconds."""

import importlib
import re
import sys

import pytest
import torch

from tests.support import run_python

pytest.importorskip("sklearn")
pytestmark = pytest.mark.slow


def output_of(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    importlib.import_module(f"examples.{name}").main()
    return capsys.readouterr().out


def torchrun(size, name, *arguments):
    options = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", size)
    hidden = {"CUDA_VISIBLE_DEVICES": ""}  # there may be fewer GPUs than ranks
    return run_python("-m", "torch.distributed.run", *options, "-m", f"examples.{name}", *arguments, **hidden).stdout


def test_the_physics_example_makes_its_table_and_plot(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    arguments = f"--seeds 1 --steps 200 --rates 0.03 --plot {tmp_path / 'plot.png'}"
    rows = output_of("multi_task", arguments, monkeypatch, capsys).splitlines()[2:]
    errors = {row[:13].strip(): float(row[13:].split()[1]) for row in rows}
    assert len(errors) == 7
    assert max(errors["MetaBalance"], errors["weighted sum"]) < min(errors["plain sum"], errors["scaled sum"]) / 2
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_the_recommender_learns(monkeypatch, capsys):
    output = output_of("recommender", "--steps 300", monkeypatch, capsys)
    assert float(re.findall(r"loss ([\d.]+),", output)[-1]) < 0.55


def test_both_kinds_of_kfac_end_lower_than_adamw_and_muon(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    arguments = f"--tasks autoencoder --seeds 1 --share 0.4 --plot {tmp_path / 'plot.png'}"
    rows = output_of("kfac", arguments, monkeypatch, capsys).splitlines()[2:]
    adamw, muon, *kfacs = (float(row[30:].split()[2]) for row in rows)
    assert len(kfacs) == 2 and max(kfacs) < min(adamw, muon) and (tmp_path / "plot.png").stat().st_size > 10_000


@pytest.mark.parametrize("task", ["gpt2", "llama", "vit", "convnet"])
def test_the_other_tasks_of_that_comparison_train(task):
    pytest.importorskip("matplotlib"), pytest.importorskip("transformers"), pytest.importorskip("timm")
    from examples import kfac

    first, *_, last = kfac.train(kfac.TASKS[task], "orthogonal KFAC", 0.03, 40, seed=0)[:, 2]
    assert last < first


def test_the_large_batch_comparison_makes_its_plot(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    arguments = f"--batches 160 320 --epochs 3 --seeds 1 --plot {tmp_path / 'plot.png'}"
    rows = output_of("large_batch", arguments, monkeypatch, capsys).splitlines()[2:]
    assert len(rows) == 4 and all(float(row.split()[3]) < 2.2 for row in rows)
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_less_memory_learns_as_float32_does(monkeypatch, capsys):
    rows = output_of("less_memory", "--seeds 1 --steps 12", monkeypatch, capsys).splitlines()[1:]
    sizes, losses = zip(*(map(float, row[40:].split()[:2]) for row in rows))
    assert [round(size) for size in sizes] == [16, 10, 6]
    assert max(losses) < 1.02 * losses[0] < 3.5


def test_fsdp_resumes(tmp_path):
    outputs = [torchrun(2, "fsdp", "--steps", steps, "--checkpoint", tmp_path) for steps in (10, 20)]
    (first, *_), (*_, last) = found = [re.findall(r"step (\d+): loss ([\d.]+)", output) for output in outputs]
    assert [[int(step) for step, _ in run] for run in found] == [[5, 10], [15, 20]]
    assert float(last[1]) < 0.8 * float(first[1])


@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_finetuning_lowers_a_tiny_gpt2s_loss(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from examples.finetune_gpt2 import finetune

    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    losses = finetune(
        transformers.GPT2LMHeadModel(config).bfloat16(), torch.arange(800) % 16, tmp_path, 8, 1e-3, length=8
    )
    assert losses["before"] > losses["after"] == pytest.approx(losses["exact"], rel=1e-2)


@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_kfac_preconditions_every_projection_of_a_small_llama(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from examples.finetune_gpt2 import finetune

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes))
    losses = finetune(model, torch.arange(800) % 16, tmp_path, 12, 1e-3, "KFAC", length=8)
    assert losses["after"] < losses["before"] and "14 layers get K-FAC" in capsys.readouterr().out
