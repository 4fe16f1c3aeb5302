"""The `ranks` fixture, which runs a function in several real processes."""

import contextlib
import datetime
import multiprocessing
import os
import time
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from bench.counts import seeing_launches

TIME_LIMIT = 180
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}  # even on a machine that has a GPU


def run_rank(rank, size, folder, function, arguments, on_gpus, warning_filters):
    try:
        warnings.resetwarnings()
        warnings.filters.extend(warning_filters)
        limit = datetime.timedelta(seconds=TIME_LIMIT)
        if on_gpus:
            torch.cuda.set_device(rank)
            torch.backends.cudnn.allow_tf32 = False
        dist.init_process_group(on_gpus or "gloo", f"file://{folder}/store", limit, size, rank)
        torch.manual_seed(0)
        kernels = []
        with seeing_launches(kernels.append) if "triton" in arguments else contextlib.nullcontext():
            function(*arguments)
        if "triton" in arguments:
            launched = torch.tensor(len(kernels), device="cuda" if on_gpus else "cpu")
            dist.all_reduce(launched)
            assert launched, "this kernel test launched no kernel"
        dist.barrier(device_ids=[rank] if on_gpus else None)  # NCCL's warns unless it is told the device
    except BaseException:
        (folder / f"rank{rank}.txt").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)  # gloo's threads can abort a Python that is shutting down


@pytest.fixture
def ranks(tmp_path_factory):
    """Runs a function in that many real processes. A failure on any, or a hang, fails the test.

    With `on_gpus`, the name of a backend for collectives, each has a GPU of its own.
    """
    pytest.importorskip("numpy", reason="torch.distributed needs NumPy to send objects")
    multiprocessing.set_forkserver_preload(["tests.preloaded"])

    def run(size, function, *arguments, on_gpus=None):
        context = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
        folder = tmp_path_factory.mktemp("ranks")
        shared = (size, folder, function, arguments, on_gpus, list(warnings.filters))
        processes = [context.Process(target=run_rank, args=(rank, *shared)) for rank in range(size)]
        with mock.patch.dict(os.environ, ENVIRONMENT if on_gpus else ENVIRONMENT | ON_THE_CPU):
            for process in processes:
                process.start()
        deadline = time.monotonic() + TIME_LIMIT
        while (codes := {process.exitcode for process in processes}) - {0} == {None} and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in processes:
            process.kill()
            process.join()
        failures = "\n".join(path.read_text() for path in sorted(folder.glob("rank*.txt")))
        assert codes == {0}, failures or f"a rank hung or died: exit codes {codes}"

    return run
