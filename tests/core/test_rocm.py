"""An NVIDIA GPU, or the mock, made to look like one of AMD's."""

import pytest

from tests.support import IS_ROCM, ROOT, needs_gpu, run_python


@needs_gpu
@pytest.mark.skipif(IS_ROCM, reason="it is ROCm already")
def test_on_rocm_the_kernel_tests_skip(tmp_path):
    """ROCm's PyTorch calls its GPUs "cuda" too, and differs in this attribute."""
    (tmp_path / "rocm.py").write_text("import torch; torch.cuda.init(); torch.version.hip = '7.0'")
    tests = ("tests/core/test_backends.py", "tests/first_order/test_stochastic_weights.py", "tests/stacks/test_gpus.py")
    arguments = ("-m", "pytest", "-q", "-p", "rocm", *tests, "-k", "triton or kernel or ranks", "-m", "not slow")
    output = run_python(*arguments, PYTHONPATH=f"{ROOT}:{tmp_path}").stdout
    assert "the kernels need an NVIDIA GPU" in output
