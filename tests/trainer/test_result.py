"""What the model holds when `train()` returns."""

import pytest
import torch
from torch import nn

from tests.support import assert_close, assert_same
from tests.trainer.support import History, attached, llama, logged, trained, trainer_for, transformers, weights_of

BF16 = torch.bfloat16
EACH_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def flat(weights):
    return torch.cat([weight.flatten().double() for weight in weights])


def average_of(history, decay=0.9):
    average = history[0]
    for updates, weights in enumerate(history[1:], 1):
        share = 1 - min(decay, (1 + updates) / (10 + updates))
        average = [old.lerp(new, share) for old, new in zip(average, weights)]
    return average


def assert_are_neighbours(rounded, exact):
    assert ((flat(rounded) - flat(exact)).abs() <= 2**-7 * flat(exact).abs()).all()


def test_16_bit_weights_keep_on_average_what_rounding_to_the_nearest_loses(tmp_path):
    start, history = weights_of(model := llama(BF16)), History()
    trained(trainer := attached(trainer_for(model, tmp_path, [history], learning_rate=4e-6)))
    trainer.save_model(tmp_path / "saved")
    saved = weights_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    exact = history.weights[-1]
    learned = flat(exact) - flat(start)

    def share_kept(weights):
        return ((flat(weights) - flat(start)) @ learned / learned.square().sum()).item()

    assert share_kept(saved) == pytest.approx(1, abs=0.15) and share_kept([each.to(BF16) for each in exact]) < 0.4
    assert_are_neighbours(saved, exact)
    exported = trainer.optimizer.optimizer.float32_state_dict(model)
    assert_same([exported[name].cpu() for name, _ in model.named_parameters()], [each.float() for each in saved])


def test_evaluations_and_the_model_have_the_average_and_checkpoints_the_training_weights(tmp_path):
    history = History()
    trainer = attached(trainer_for(llama(), tmp_path, [history], **EACH_STEP), ema_decay=0.9)
    result, losses = trained(trainer), logged(trainer, "eval_loss")
    assert_close(result, average_of(history.weights))
    assert trainer.evaluate()["eval_loss"] == losses[-1]
    checkpoint = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert_same(weights_of(checkpoint), history.weights[1])
    torch.nn.utils.vector_to_parameters(flat(average_of(history.weights[:2])).float(), checkpoint.parameters())
    assert trainer_for(checkpoint, tmp_path).evaluate()["eval_loss"] == pytest.approx(losses[1], rel=1e-5)
    resumed = attached(trainer_for(llama(), tmp_path, **EACH_STEP), ema_decay=0.9)
    assert_same(trained(resumed, tmp_path / "checkpoint-2"), result)


@pytest.mark.parametrize(("dtype", "ema_decay"), [(torch.float32, 0.9), (BF16, None), (BF16, 0.9)])
def test_the_best_model_comes_with_its_own_remainders_or_average(dtype, ema_decay, tmp_path):
    """The loss falls, so the highest is the first step's."""

    class StopAtTheBest(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step == 2

    def trainer(callbacks=(), **arguments):
        every_second = EACH_STEP | {"eval_steps": 2, "save_steps": 2, "learning_rate": 1e-3}
        return attached(
            trainer_for(llama(dtype), tmp_path, callbacks, **every_second, **arguments), ema_decay=ema_decay
        )

    best = trainer(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    result = trained(best)
    assert best.state.best_model_checkpoint.endswith("checkpoint-2")
    assert_same(result, trained(trainer([StopAtTheBest()])))


def test_a_best_checkpoint_without_the_optimizer_is_refused_before_training(tmp_path):
    options = EACH_STEP | {"load_best_model_at_end": True, "save_only_model": True, "max_steps": 1}
    with pytest.raises(RuntimeError, match="Turn off save_only_model"):
        attached(trainer_for(llama(BF16), tmp_path, **options)).train()
    attached(trainer_for(llama(), tmp_path, **options)).train()


def test_other_callbacks_see_the_result_when_training_ends(tmp_path):
    class Looking(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **others):
            self.weights = weights_of(model)

    result = trained(attached(trainer_for(llama(), tmp_path, [looking := Looking()]), ema_decay=0.9))
    assert_same(looking.weights, result)


def test_batchnorms_statistics_are_left_averaged_too(tmp_path):
    class Normalising(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen = nn.BatchNorm1d(8), []

        def forward(self, input_ids, labels):
            loss = self.norm(input_ids.float()).square().mean()
            self.seen.append([self.norm.running_mean.clone()])
            return {"loss": loss}

    trained(attached(trainer_for(model := Normalising(), tmp_path, label_names=["labels"]), ema_decay=0.9))
    assert_close([model.norm.running_mean], average_of(model.seen))


def test_a_second_run_has_an_average_of_its_own(tmp_path):
    trainer = attached(trainer_for(model := llama(), tmp_path, [history := History()]), ema_decay=0.9)
    trained(trainer)
    model.load_state_dict(llama().state_dict())
    model.lm_head.requires_grad_(False)
    result = trained(trainer)
    assert_same(result[-1], weights_of(llama())[-1])
    assert_close(result, average_of(history.weights[4:]))


def test_after_an_interrupt_an_evaluation_is_of_what_would_be_saved(tmp_path):
    class Interrupting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 3:
                raise KeyboardInterrupt

    trainer = attached(trainer_for(model := llama(), tmp_path, [Interrupting()]), ema_decay=0.9)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer_for(model, tmp_path).evaluate()["eval_loss"]
