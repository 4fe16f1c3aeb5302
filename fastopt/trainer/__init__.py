"""One line for transformers' Trainer. Only `run.py` imports transformers, and only `attach` imports that."""
