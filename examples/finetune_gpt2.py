"""Fine-tune distilgpt2 with LAMB or KFAC through Hugging Face's Trainer. Run: python -m examples.finetune_gpt2

Without --text it learns from the reference pages that ship with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fastopt


def finetune(model, tokens, output, steps, length=64, resume=False, optimizer="lamb"):
    """The held-out loss before and after."""
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    examples = [{"input_ids": row, "labels": row} for row in rows]
    settings = TrainingArguments(
        output,
        max_steps=steps,
        save_steps=max(1, steps // 2),
        logging_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        weight_decay=0.01,  # Trainer's default of 0 would turn LAMB into plain Adam
        max_grad_norm=0,  # LAMB clips by itself
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    if optimizer == "kfac":
        kfac = fastopt.KFAC(model, lr=1e-4)
        print(kfac.summary())
        settings.max_grad_norm, choice = 1.0, {"optimizers": (kfac, None)}
    else:
        choice = {"optimizer_cls_and_kwargs": (fastopt.Lamb, {"lr": 1e-3})}
    trainer = Trainer(model, settings, train_dataset=examples[16:], eval_dataset=examples[:16], **choice)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=resume or None)
    return before, trainer.evaluate()["eval_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--optimizer", choices=["lamb", "kfac"], default="lamb")
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="results/distilgpt2")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else " ".join("\n".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"])
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    options = {"resume": arguments.resume, "optimizer": arguments.optimizer}
    before, after = finetune(model, tokens, arguments.output, arguments.steps, **options)
    print(f"held-out loss: {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
