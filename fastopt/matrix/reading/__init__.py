"""Reading a model, for Muon and KFAC alike: its hidden matrices, its output layers and its fused projections."""
