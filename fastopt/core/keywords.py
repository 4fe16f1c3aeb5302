"""The meanings of the arguments that several classes or methods share. A docstring may give its own instead."""

MEANINGS = {
    "params": "The parameters to train, or dicts that each have the `params` and the settings of one group.",
    "lr": "The learning rate, as a number or a tensor of one element.",
    "betas": "β₁ and β₂, the shares of their old values that the running averages m of g and v of g² keep at a step.",
    "eps": "ε, which is added to the root of v so that nothing is divided by zero.",
    "weight_decay": "λ, the strength of the pull of the weights toward zero.",
    "maximize": "Whether to climb the gradient, and so maximize the loss.",
    "foreach": "Has no effect. It is accepted so that existing calls work.",
    "capturable": "Has no effect, since a CUDA graph can capture any first-order step.",
    "differentiable": "Must be false, since the step works in place.",
    "backend": (
        '`"auto"` runs the Triton kernels on an NVIDIA GPU, the compiled reference on a CPU, and the pure-PyTorch '
        'reference elsewhere. `"triton"`, `"compiled"` or `"reference"` insists on one of them.'
    ),
    "compensate": (
        "Whether each 16-bit weight keeps what rounding drops from it, at 2 bytes an element, so that small updates "
        'are not lost. The first-order classes also take `"stochastic"`, which rounds at random and needs no memory.'
    ),
    "fused_amp": (
        "Whether the step itself unscales the gradients and skips after an overflow when a `GradScaler` calls it. "
        "float16 weights need this."
    ),
    "moments": '`"float32"`, or `"8bit"` to keep m and v of large tensors in 2.25 bytes an element instead of 8.',
    "skip_layers": "Names or classes of modules that get no curvature, nor do the modules inside them.",
    "curvature_interval": "With the value n, the curvature is measured on updates 1, 1 + n, 1 + 2n and so on.",
    "inverse_interval": "With the value n, the curvature is inverted on updates 1, 1 + n, 1 + 2n and so on.",
    "process_group": (
        "The ranks that train the same model on different data. `None` is the default group, if there is one, and "
        "`False` is this rank alone."
    ),
    "num_tasks": "The number of tasks, from 1 to 64, or a list of their names.",
    "scaler": "A `GradScaler`, for float16 training. `backward` then scales the losses itself.",
    "closure": "A function that runs the forward and backward passes. It is called first, with gradients enabled.",
    "set_to_none": "Whether to drop each `.grad`, which frees its memory, instead of filling it with zeros.",
    "param_group": "A dict with the `params` of the new group, and any settings that differ from the optimizer's.",
    "losses": (
        "A sequence or a 1-D tensor with a scalar loss for each task, or a mapping from the names or indices of some "
        "tasks to their losses. `None` stands for a task without a loss."
    ),
    "retain_graph": "Whether to keep the graph after the last task's backward pass.",
}
