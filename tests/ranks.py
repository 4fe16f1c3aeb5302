"""The `ranks` fixture, which runs a function in several real processes."""

import datetime
import multiprocessing
import os
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist

TIME_LIMIT = 180
# Ranks share one machine, so they stay on its CPU, with interpreted kernels, even where it has a GPU.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict", "fastopt"]


def run_rank(rank, size, folder, function, arguments):
    try:
        limit = datetime.timedelta(seconds=TIME_LIMIT)
        dist.init_process_group("gloo", f"file://{folder}/store", limit, size, rank)
        torch.manual_seed(0)
        if "triton" in arguments:
            from fastopt.kernels import runtime

            with mock.patch.object(runtime, "launch", wraps=runtime.launch) as launch:
                function(*arguments)
            launched = torch.tensor(sum(call.args[0].__name__ != "_probe" for call in launch.call_args_list))
            dist.all_reduce(launched)
            assert launched, "this kernel test launched no kernel"
        else:
            function(*arguments)
        dist.barrier()
    except BaseException:
        (folder / f"rank{rank}.txt").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


@pytest.fixture
def ranks(tmp_path_factory):
    """Runs a function in that many real processes. A failure on any, or a hang, fails the test."""
    pytest.importorskip("numpy", reason="torch.distributed needs NumPy to send objects")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)

    def run(size, function, *arguments):
        folder = tmp_path_factory.mktemp("ranks")
        processes = [context.Process(target=run_rank, args=(r, size, folder, function, arguments)) for r in range(size)]
        with mock.patch.dict(os.environ, ENVIRONMENT):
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
