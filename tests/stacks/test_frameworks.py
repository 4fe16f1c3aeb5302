"""Hugging Face's Trainer, Lightning and timm, each against a plain loop."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastopt
from tests.multi_task.support import statistics_of
from tests.support import (
    ALGORITHMS,
    DEVICE,
    ELEMENTWISE,
    ROOT,
    assert_close,
    assert_same,
    clones,
    each,
    tolerance_for,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")  # its advice, which depends on the machine
OPTIONS = {"lr": 0.02, "weight_decay": 0.1}
WHOLE = {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.75, "ema_warmup": False}
ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(4, 3, bias=False), nn.Linear(3, 2, bias=False)

    def forward(self, rows):
        first, second = (self.head(self.trunk(rows).tanh()).float() - rows[:, :2]).square().mean(0)
        return {"loss": first + second, "losses": [first, -second]}


def make(kind, model, **options):
    if kind is fastopt.SecondOrderOptimizer:
        return kind(model, "Cov", {"Linear": "Kron"}, {"damping": 0.1, "ema_decay": 0.5}, lr=0.02, momentum=0.5)
    if kind is fastopt.GradVac:
        return kind(fastopt.Lamb(model.parameters(), **OPTIONS), 2, beta=0.3)
    if kind is fastopt.KFAC:
        return kind(model, **OPTIONS, curvature_interval=2, inverse_interval=3)
    return kind(model.parameters(), **OPTIONS, **options)


def plain_loop(kind, accumulate, clip, balance=False):
    model = Net().to(DEVICE)
    optimizer = make(kind, model)
    method = fastopt.MetaBalance(model.parameters()) if balance else optimizer if kind is fastopt.GradVac else None
    for batches in ROWS.to(DEVICE).view(-1, accumulate, 2, 4):
        for rows in batches:
            if method is None:
                (model(rows)["loss"] / accumulate).backward()
            else:
                method.backward([loss / accumulate for loss in model(rows)["losses"]])
        if method is not None:
            method.merge()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return [param.cpu() for param in model.parameters()]


def run_trainer(folder, accumulate, build, resume=None):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=accumulate, num_train_epochs=1,
        learning_rate=0.02, weight_decay=0.1, lr_scheduler_type="constant", max_grad_norm=0.5, save_steps=3,
        report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    model = Net()
    trainer = build(transformers.Trainer, model, {"args": arguments, "train_dataset": [{"rows": r} for r in ROWS]})
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(ROWS)
    trainer.train(resume_from_checkpoint=resume)
    return [param.cpu() for param in model.parameters()]


def check_trainer(folder, accumulate, build, expected, tolerance=1e-6):
    result = run_trainer(folder, accumulate, build)
    assert_close(result, expected, tolerance)
    assert_same(run_trainer(folder, accumulate, build, str(folder / "checkpoint-3")), result)


@each(ALGORITHMS)
@pytest.mark.parametrize("route", ["optimizers", "optimizer_cls_and_kwargs"])
@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_trainer_accumulates_and_resumes(cls, route, backend, tmp_path):
    def build(trainer, model, common):
        if route == "optimizers":
            return trainer(model, optimizers=(make(cls, model, backend=backend), None), **common)
        return trainer(model, optimizer_cls_and_kwargs=(cls, {"lr": 0.02, "backend": backend}), **common)

    check_trainer(tmp_path, 2, build, plain_loop(cls, 2, 0.5), tolerance_for(cls, backend))


@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_trainer_resumes_8_bit_moments(backend, tmp_path):
    trainers = []

    def build(trainer, model, common):
        model.trunk, model.head = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64)), nn.Linear(64, 2)
        options = {"lr": 0.02, "moments": "8bit", "backend": backend}
        trainers.append(trainer(model, optimizer_cls_and_kwargs=(fastopt.AdamW, options), **common))
        return trainers[-1]

    assert_same(run_trainer(tmp_path, 2, build), run_trainer(tmp_path, 2, build, str(tmp_path / "checkpoint-3")))
    assert trainers[1].optimizer.state[trainers[1].model.trunk[1].weight]["exp_avg_codes"].dtype == torch.int8


@pytest.mark.parametrize(("cls", "accumulate"), [(fastopt.SecondOrderOptimizer, 2), (fastopt.KFAC, 2)])
@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_trainer_with_a_second_order_optimizer(cls, accumulate, tmp_path):
    def build(trainer, model, common):
        return trainer(model, optimizers=(make(cls, model), None), **common)

    check_trainer(tmp_path, accumulate, build, plain_loop(cls, accumulate, 0.5))


@pytest.mark.parametrize("balance", [False, True], ids=["GradVac", "MetaBalance"])
@pytest.mark.usefixtures("trainer_on_one_gpu")
def test_the_multi_task_recipe_for_trainer(balance, tmp_path):
    kind = fastopt.Lamb if balance else fastopt.GradVac

    def build(trainer, model, common):
        from examples.multi_task_trainer import MultiTaskTrainer

        optimizer = make(kind, model)
        method = fastopt.MetaBalance(model.parameters(), num_tasks=2) if balance else optimizer
        return MultiTaskTrainer(model, method=method, optimizers=(optimizer, None), **common)

    check_trainer(tmp_path, 2, build, plain_loop(kind, 2, 0.5, balance))


def run_lightning(folder, module, resume=None, **options):
    lightning = pytest.importorskip("lightning")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=[saver], logger=False, enable_progress_bar=False, enable_model_summary=False,
        devices=1, reload_dataloaders_every_n_epochs=1, **options,
    )  # fmt: skip
    module.train_dataloader = lambda: torch.utils.data.DataLoader(ROWS.chunk(2)[module.current_epoch], 2)
    trainer.fit(module, ckpt_path=resume)
    return [param.cpu() for param in module.parameters()]


def automatic(kind, **options):
    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, rows):
            return self.net(rows)["loss"]

        def configure_optimizers(self):
            return make(kind, self.net, **options)

    return Module()


@each([*ALGORITHMS, fastopt.KFAC, fastopt.SecondOrderOptimizer])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_lightning_clips_mixes_precision_and_resumes(cls, precision, tmp_path):
    accumulate = 2

    def fit(resume=None):
        options = {"precision": precision}
        if precision == "scaled":
            scaler = torch.amp.GradScaler(DEVICE.type, init_scale=64.0)
            plugins = pytest.importorskip("lightning.pytorch.plugins")
            options = {"plugins": plugins.MixedPrecision("16-mixed", DEVICE.type, scaler)}
        options |= {"gradient_clip_val": 0.5, "accumulate_grad_batches": accumulate}
        return run_lightning(tmp_path, automatic(cls), resume, **options)

    if cls is fastopt.SecondOrderOptimizer and precision == "scaled":
        with pytest.raises(RuntimeError, match="Pass scaler="):
            fit()
        return
    result = fit()
    assert_close(result, plain_loop(cls, accumulate, 0.5), 1e-6 if precision == "32-true" else 2e-3)
    assert_same(fit(tmp_path / "epoch=0.ckpt"), result)


@pytest.mark.parametrize("balance", [False, True], ids=["GradVac", "MetaBalance"])
def test_the_multi_task_recipe_for_lightning(balance, tmp_path):
    pytest.importorskip("lightning")
    from examples.multi_task_lightning import MultiTaskModule

    kind = fastopt.Lamb if balance else fastopt.GradVac

    def optimizers(model):
        return [fastopt.MetaBalance(model.parameters())] * balance + [make(kind, model)]

    modules = [MultiTaskModule(Net(), optimizers, max_norm=0.5) for _ in range(2)]
    result = run_lightning(tmp_path, modules[0])
    assert_close(result, plain_loop(kind, 1, 0.5, balance))
    assert_same(run_lightning(tmp_path, modules[1], tmp_path / "epoch=0.ckpt"), result)
    assert_same(*(statistics_of(module.trainer.optimizers[0]) for module in modules))


@each(ELEMENTWISE)
def test_timms_factory_builds_each_optimizer(cls):
    timm = pytest.importorskip("timm.optim")
    fastopt.register_with_timm()
    fastopt.register_with_timm()
    ours, direct = (Net().to(DEVICE) for _ in range(2))
    optimizer = timm.create_optimizer_v2(ours, f"fast{cls.__name__.lower()}", foreach=True, betas=(0.8, 0.9), **OPTIONS)
    assert type(optimizer) is cls
    expected = train(make(cls, direct, betas=(0.8, 0.9)), list(direct.parameters()), 2)
    assert_same(train(optimizer, list(ours.parameters()), 2), expected)


@each(ALGORITHMS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_accelerate_makes_no_state_before_it_has_sharded(cls, device):
    accelerate = pytest.importorskip("accelerate")
    optimizer = cls(nn.Linear(3, 3, device=device).parameters())
    accelerate.Accelerator().prepare_optimizer(optimizer)
    assert len(optimizer.state) == 0


def test_timms_distributed_checkpoint_loads_in_part(tmp_path):
    old = pytest.importorskip("timm.optim").Lamb(theirs := list(Net().to(DEVICE).parameters()), **OPTIONS)
    new = fastopt.Lamb(ours := clones(train(old, theirs, 3)))
    dcp.save(old.state_dict(), checkpoint_id=tmp_path)
    state = new.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    new.load_state_dict(state)
    assert_close(train(new, ours, 3, 3), train(old, theirs, 3, 3))


def averaged_loop(cls, accumulate):
    """PyTorch's own clipping and average, around the plain step."""
    model = Net().to(DEVICE)
    optimizer = make(cls, model, max_grad_norm=None)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    for batches in ROWS.to(DEVICE).view(-1, accumulate, 2, 4):
        optimizer.zero_grad()
        (sum(model(rows)["loss"] for rows in batches) / accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        average.update_parameters(model)
    return [param.cpu() for param in model.parameters()], [param.cpu() for param in average.parameters()]


def averages_in(optimizer):
    return [state["ema"].cpu() for state in optimizer.state.values()]


@each([fastopt.AdamW, fastopt.RangerLars])
def test_lightning_clips_and_averages_in_the_step_and_resumes(cls, tmp_path):
    expected, average = averaged_loop(cls, 2)
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        assert_close(
            run_lightning(tmp_path, module := automatic(cls, **WHOLE), resume, accumulate_grad_batches=2), expected
        )
        assert_close(averages_in(module.trainer.optimizers[0]), average)


def recipe(word, language="py"):
    page = (ROOT / "docs" / "training-stacks.md").read_text()
    (block,) = [code for code in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL) if word in code]
    return block


def test_the_manuals_callback_validates_with_the_average_and_saves_the_training_weights(tmp_path):
    pytest.importorskip("lightning")
    exec(recipe("ValidateWithTheAverage"), names := {})
    expected, average = averaged_loop(fastopt.AdamW, 2)
    for resume in (None, tmp_path / "epoch=0.ckpt"):
        module, seen = automatic(fastopt.AdamW, **WHOLE), []
        module.val_dataloader = lambda: torch.utils.data.DataLoader(ROWS[:1])
        module.validation_step = lambda *_, module=module, seen=seen: seen.append(clones(module.parameters()))
        module.configure_callbacks = names["ValidateWithTheAverage"]
        assert_close(run_lightning(tmp_path, module, resume, accumulate_grad_batches=2), expected)
        assert_close([param.cpu() for param in seen[-1]], average)


def test_the_manuals_config_for_hydra():
    hydra, omegaconf = pytest.importorskip("hydra"), pytest.importorskip("omegaconf")
    names = {"hydra": hydra, "config": omegaconf.OmegaConf.create(recipe("_target_", "yaml")), "model": Net()}
    exec(recipe("hydra.utils"), names)
    optimizer, group = names["optimizer"], names["optimizer"].state_dict()["param_groups"][0]
    assert (type(optimizer), optimizer.max_grad_norm, group["lr"], group["betas"]) == (
        fastopt.AdamW,
        1,
        3e-4,
        (0.9, 0.95),
    )


def test_the_manuals_config_for_lightning_cli(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    cli, demos = (pytest.importorskip(f"lightning.pytorch.{name}") for name in ("cli", "demos.boring_classes"))
    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(recipe("class_path", "yaml"))
    quiet = {"max_steps": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    arguments = ["fit", "--config", "config.yaml"]
    run = cli.LightningCLI(demos.BoringModel, args=arguments, trainer_defaults=quiet, save_config_callback=None)
    (optimizer,) = run.trainer.optimizers
    assert (type(optimizer), optimizer.max_grad_norm, optimizer.param_groups[0]["lr"]) == (fastopt.AdamW, 1, 3e-4)
    assert optimizer.grad_norm > 0
