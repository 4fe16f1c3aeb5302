"""Fine-tune distilgpt2 through Hugging Face's Trainer, with one line of fastopt. Run: python -m examples.finetune_gpt2

Without --text it learns from the reference pages that ship with Python. It reports the held-out loss of the model that
`save_model()` writes, and for 16-bit weights that of the exact ones too. `--optimizer torch` leaves the line out.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import fastopt

HELD_OUT = 64  # rows


class KeepExactWeights(TrainerCallback):
    """Only for the report: the float32 weights that the last step's 16-bit ones stand for."""

    weights = None

    def on_step_end(self, args, state, control, model, optimizer, **others):
        if state.global_step == state.max_steps and model.dtype != torch.float32:
            self.weights = optimizer.optimizer.float32_state_dict(model)


@torch.no_grad()
def held_out_loss(folder, rows, weights=None):
    """In float32 arithmetic, whose own rounding is far below a short run's gain."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if weights is not None:
        model.load_state_dict(weights)
    return torch.stack([model(batch, labels=batch).loss for batch in rows.split(8)]).mean().item()


def finetune(model, tokens, output, steps, lr, optimizer="AdamW", length=64, resume=False):
    """The held-out losses of the model before, as it is saved, and with its exact weights."""
    rows, output = tokens[: len(tokens) // length * length].view(-1, length), Path(output)
    examples = [{"input_ids": row, "labels": row} for row in rows[HELD_OUT:]]
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        learning_rate=lr,
        save_steps=max(1, steps // 2),
        logging_steps=5,
        per_device_train_batch_size=4,
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    model.save_pretrained(output / "before")
    trainer, exact = Trainer(model, arguments, train_dataset=examples), KeepExactWeights()
    if optimizer != "torch":
        fastopt.attach(trainer, optimizer)
        trainer.add_callback(exact)
    trainer.train(resume_from_checkpoint=resume or None)
    trainer.save_model(output / "after")

    if optimizer in ("Muon", "KFAC"):
        print(trainer.optimizer.optimizer.summary())
    losses = {name: held_out_loss(output / name, rows[:HELD_OUT]) for name in ("before", "after")}
    return losses | (
        {"exact": held_out_loss(output / "after", rows[:HELD_OUT], exact.weights)} if exact.weights else {}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--optimizer", default="AdamW", help="AdamW, Lamb, Muon, KFAC and so on, or torch")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="results/distilgpt2")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else " ".join("\n".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    losses = finetune(
        model, tokens, options.output, options.steps, options.lr, options.optimizer, resume=options.resume
    )
    print("held-out loss:", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))


if __name__ == "__main__":
    main()
