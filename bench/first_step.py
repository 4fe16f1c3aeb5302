"""How long each algorithm's first step takes in a new process, which is mostly compilation."""

import json
import os
import subprocess
import sys
import tempfile
import time


def measure() -> dict[str, dict[str, float]]:
    """Seconds with an empty Triton cache, and then with the cache that this has filled."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-m", __name__], os.environ | {"TRITON_CACHE_DIR": cache}
        return {state: json.loads(subprocess.check_output(command, env=environment)) for state in ("cold", "cached")}


def _main() -> None:
    import torch

    import fastopt
    from bench import contenders, standin

    if not torch.cuda.is_available():
        standin.install()
    model = torch.nn.Linear(4, 4, device="cuda" if torch.cuda.is_available() else "cpu")
    params, triton = list(model.parameters()), {"backend": "triton"}
    vaccine = fastopt.GradVac(torch.optim.SGD(params), 4, **triton)
    steps = {
        **{name: cls(params, **triton).step for name, cls in contenders.ALGORITHMS.items()},
        "second order": fastopt.SecondOrderOptimizer(model, "Cov", {"Linear": "Diag"}, {}, **triton).step,
        "KFAC": fastopt.KFAC(model, **triton).step,
        "GradVac, 4 tasks": vaccine.merge,
    }
    seconds = {}
    model(params[0].detach()).sum().backward()
    for name, step in steps.items():
        if step == vaccine.merge:
            vaccine.backward([params[0].sum()] * 4)
        start = time.perf_counter()
        step()
        seconds[name] = round(time.perf_counter() - start, 2)
    print(json.dumps(seconds))


if __name__ == "__main__":
    _main()
