"""What the optimizers share: declarations, state, checkpoints, checks, the plan, and sums over ranks."""
