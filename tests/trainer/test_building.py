"""What `attach` builds, and that it clips and logs as Trainer's own optimizer would."""

import math

import pytest
import torch

import fastopt
from tests.support import DEVICE, FIRST_ORDER, assert_close, assert_same, each, run_python
from tests.trainer.support import attached, llama, logged, trained, trainer_for, transformers, weights_of

ARGUMENTS = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.1, "logging_steps": 1}


@pytest.mark.parametrize("max_grad_norm", [0.5, 0])
def test_adamw_gives_the_run_of_trainers_own_optimizer_with_no_pass_of_trainers(max_grad_norm, backend, tmp_path):
    options = ARGUMENTS | {"max_grad_norm": max_grad_norm, "gradient_accumulation_steps": 2, "warmup_steps": 1}
    expected = trained(theirs := trainer_for(llama(), tmp_path, **options, optim="adamw_torch"))
    ours = attached(trainer_for(llama(), tmp_path, **options), backend=backend)
    ours.accelerator.clip_grad_norm_ = None
    assert_close(trained(ours), expected, 2e-6)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert min(logged(ours, "grad_norm")) > 0.5


@each([*FIRST_ORDER, fastopt.KFAC])
def test_each_class_trains_by_the_arguments_and_resumes(cls, tmp_path):
    def trainer():
        return attached(trainer_for(llama(), tmp_path, **ARGUMENTS, save_strategy="steps", save_steps=2), cls.__name__)

    result = trained(first := trainer())
    assert_same(trained(trainer(), tmp_path / "checkpoint-2"), result)
    optimizer = first.optimizer.optimizer
    assert type(optimizer) is cls and optimizer.max_grad_norm == 1.0
    for group in optimizer.param_groups:
        assert (group["initial_lr"], group["betas"], group.get("adam_eps", group["eps"])) == (1e-2, (0.8, 0.9), 1e-4)
        assert all(group["weight_decay"] == 0.1 * (param.dim() > 1) for param in group["params"])


def test_a_keyword_overrides_its_argument(tmp_path):
    keywords = {"lr": 0.5, "betas": (0.1, 0.2), "eps": 0.3, "weight_decay": 0.4, "max_grad_norm": None}
    optimizer = attached(trainer_for(llama(), tmp_path, **ARGUMENTS), fastopt.RAdam, **keywords).create_optimizer()
    assert [optimizer.param_groups[0].get(key) for key in keywords] == list(keywords.values())
    assert (optimizer.param_groups[1]["weight_decay"], optimizer.max_grad_norm) == (0, None)


def test_muon_routes_and_scales_as_for_model_does(tmp_path):
    def settings(optimizer):
        keys = ("use_muon", "matrices", "adjust_lr_fn", "eps")
        return {param: [group[key] for key in keys] for group in optimizer.param_groups for param in group["params"]}

    skipped = {"skip_layers": ["model.layers.0.mlp"]}
    optimizer = attached(trainer_for(model := llama(), tmp_path), "muon", **skipped).create_optimizer()
    assert settings(optimizer) == settings(fastopt.Muon.for_model(model, **skipped))


@each([fastopt.Lamb, fastopt.NvLamb, fastopt.FusedLAMB])
def test_lamb_keeps_its_trust_ratio_at_a_decay_of_zero(cls, tmp_path):
    trained(trainer := attached(trainer_for(llama(), tmp_path, max_steps=1), cls))
    assert all((state["trust_ratio"] == 1) == (param.dim() == 1) for param, state in trainer.optimizer.state.items())


def test_a_scaled_loss_is_clipped_after_unscaling_and_an_overflow_is_logged(tmp_path):
    runs = []
    for scaler in (None, torch.amp.GradScaler(DEVICE.type, init_scale=2.0**10)):
        trainer = attached(trainer_for(llama(), tmp_path, **ARGUMENTS, max_grad_norm=0.5))
        trainer.accelerator.scaler = scaler
        runs.append([trained(trainer), logged(trainer, "grad_norm")])
    assert_close(*runs)
    trainer = attached(trainer_for(model := llama(), tmp_path, **ARGUMENTS, max_steps=1))
    trainer.accelerator.scaler, start = torch.amp.GradScaler(DEVICE.type, init_scale=math.inf), weights_of(model)
    assert_same([trained(trainer), logged(trainer, "grad_norm")], [start, [math.inf]])


def test_a_new_model_from_model_init_gets_a_new_optimizer(tmp_path):
    plain = attached(trainer_for(llama(), tmp_path))
    trainer = attached(
        transformers.Trainer(None, plain.args, train_dataset=plain.train_dataset, model_init=lambda: llama())
    )
    assert_same([trained(trainer), trained(trainer)], [trained(plain)] * 2)


def test_bad_calls_are_refused_and_change_nothing(tmp_path):
    trainer = trainer_for(llama(), tmp_path)
    for optimizer in ("Adam", torch.optim.AdamW, fastopt.PCGrad, fastopt.AdamW(llama().parameters()), None):
        with pytest.raises(ValueError, match=r"does not know the optimizer.*'KFAC'"):
            fastopt.attach(trainer, optimizer)
    for keyword in ("learning_rate", "params", "model", "skip_layers"):
        with pytest.raises(TypeError, match=rf"cannot pass {keyword} to AdamW.*moments"):
            fastopt.attach(trainer, **{keyword: 1})
    with pytest.raises(TypeError, match="takes a Trainer"):
        fastopt.attach(trainer.model)
    fastopt.attach(trainer)
    for has_one in (
        trainer,
        transformers.Trainer(llama(), trainer.args, optimizers=(trainer.create_optimizer(), None)),
    ):
        with pytest.raises(ValueError, match="already has an optimizer"):
            fastopt.attach(has_one)


def test_an_optimizer_that_takes_its_place_is_refused(tmp_path):
    trainer = attached(trainer_for(llama(), tmp_path))
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(RuntimeError, match="another optimizer than attach's"):
        trainer.train()


def test_other_trainers_are_left_alone(tmp_path):
    attached(first := trainer_for(llama(), tmp_path))
    other = transformers.Trainer(llama(), first.args, train_dataset=first.train_dataset)
    assert type(other.create_optimizer()) is torch.optim.AdamW and first.args.max_grad_norm == 1.0


@pytest.mark.slow
def test_importing_fastopt_does_not_import_transformers():
    run_python("-c", "import sys, fastopt; assert 'transformers' not in sys.modules")
