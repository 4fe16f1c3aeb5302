"""TRL's trainers, each beside its run with its own optimizer."""

import pytest
import torch

from tests.support import assert_close
from tests.trainer.support import QUIET, ROWS, WORDS, attached, llama, logged, tokenizer, trained, weights_of

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
TEXTS = [" ".join(WORDS[at] for at in row) for row in ROWS[:8]]


def trainer_of(kind, folder, **options):
    llama().save_pretrained(start := str(folder / "start"))
    common = QUIET | {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "logging_steps": 1, "bf16": False}
    common |= {"use_cpu": not torch.cuda.is_available(), "save_strategy": "no", "per_device_train_batch_size": 4}
    if kind == "SFT":
        columns = {"text": TEXTS}
    elif kind == "DPO":
        columns = {"prompt": ["a b"] * 8, "chosen": [f" {text}" for text in TEXTS], "rejected": [" n n n"] * 8}
    else:
        columns, common = {"prompt": TEXTS}, common | {"num_generations": 4, "max_completion_length": 4}
        options["reward_funcs"] = lambda completions, **others: [
            float(sum(map(ord, each))) / 100 for each in completions
        ]
    arguments, data = getattr(trl, f"{kind}Config")(str(folder), **common), datasets.Dataset.from_dict(columns)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        start, args=arguments, train_dataset=data, processing_class=tokenizer(), **options
    )


def lora():
    return pytest.importorskip("peft").LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


@pytest.mark.parametrize(("kind", "has_adapters"), [("SFT", False), ("SFT", True), ("DPO", False), ("GRPO", False)])
def test_the_run_is_that_of_the_trainers_own_optimizer(kind, has_adapters, tmp_path):
    def trainer():
        return trainer_of(kind, tmp_path, **{"peft_config": lora()} if has_adapters else {})

    start = weights_of((theirs := trainer()).model)
    expected = trained(theirs)
    assert_close(trained(ours := attached(trainer())), expected, 1e-5)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert max((new - old).abs().max() for new, old in zip(expected, start)) > 1e-3


@pytest.mark.parametrize("optimizer", ["Muon", "KFAC"])
def test_the_matrix_classes_train_the_adapters_of_peft_config(optimizer, tmp_path):
    trained(trainer := attached(trainer_of("SFT", tmp_path, peft_config=lora()), optimizer))
    assert sum(bool(param.any()) for name, param in trainer.model.named_parameters() if "lora_B" in name) == 7
