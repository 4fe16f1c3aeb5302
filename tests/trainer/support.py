"""A tiny Llama in a real Trainer."""

import pytest
import torch

import fastopt

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
ROWS = [[2 + (start + place * (1 + start % 3)) % 14 for place in range(8)] for start in range(24)]
QUIET = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, attn_implementation="eager", use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def trainer_for(model, folder, callbacks=(), **arguments):
    defaults = {"max_steps": 4, "learning_rate": 1e-2, "per_device_train_batch_size": 4, "save_strategy": "no"}
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    arguments = transformers.TrainingArguments(str(folder), **QUIET | defaults | arguments)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=list(callbacks))


def attached(trainer, optimizer="AdamW", **keywords):
    fastopt.attach(trainer, optimizer, **keywords)
    return trainer


def weights_of(model):
    whole = (param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters())
    return [param.detach().cpu().clone() for param in whole]


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return weights_of(trainer.model)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


class History(transformers.TrainerCallback):
    """The exact weights after each step."""

    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, optimizer, **others):
        exported = optimizer.optimizer.float32_state_dict(model)
        self.weights.append([exported[name].cpu().clone() for name, _ in model.named_parameters()])
