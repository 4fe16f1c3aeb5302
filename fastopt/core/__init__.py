"""What the optimizers share: state, checkpoints, backend choice, batching and collectives."""
