# Each target installs what it needs into .venv. To use an environment of your own: make test VENV=path
VENV ?= .venv
PYTHON ?= python3
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -p no:benchmark
ON_TWO_CORES := -n 2 --dist worksteal
SIMULATORS := tests/simulators
ON_PTXSIM := PYTHONPATH=$(SIMULATORS) $(PYTEST) -p ptxsim.plugin
ON_MOCK_GPUS := $(SIMULATORS)/cudasim/run --gpus 2
CUDA_TESTS := $(addprefix tests/first_order/,test_pretrained.py test_fused_fallback.py)
CUDA_TESTS += $(addprefix tests/core/,test_gpu.py test_graphs.py test_rocm.py)
CUDA_TESTS += $(addprefix tests/matrix/,kfac/test_values.py muon/test_values.py)
export OLDEST_TRITON := $(abspath $(VENV))/oldest-triton

.PHONY: test test-slow simulate compiled on-ptxsim on-the-mock test-exhaustive bench gpu-check lint

test: $(VENV)/.dev
	$(PYTEST) $(ON_TWO_CORES) --sample -m "not slow and not exhaustive"

test-slow: $(VENV)/.dev
	$(PYTEST) $(ON_TWO_CORES) -m "slow and not exhaustive"

# What can be checked of the kernels without a GPU. It needs Linux, gcc and a CUDA 13 build of PyTorch.
simulate: on-ptxsim on-the-mock compiled

on-ptxsim: $(VENV)/.dev
	$(ON_PTXSIM) $(SIMULATORS)/ptxsim/selftest.py --noconftest
	$(ON_PTXSIM) $(ON_TWO_CORES) -m "kernel and not exhaustive" --ignore tests/stacks  # ranks interpret

on-the-mock: $(VENV)/.dev
	$(ON_MOCK_GPUS) $(PYTEST) $(SIMULATORS)/cudasim/selftest.py --noconftest
	$(ON_MOCK_GPUS) --lag $(PYTEST) $(ON_TWO_CORES) $(CUDA_TESTS) -m "not exhaustive"
	$(ON_MOCK_GPUS) $(PYTEST) tests/stacks/test_gpus.py

compiled: $(VENV)/.dev $(OLDEST_TRITON)
	$(PYTEST) $(ON_TWO_CORES) tests/kernels -m "not exhaustive"

# The rest of what the targets above take samples of.
test-exhaustive: $(VENV)/.dev $(OLDEST_TRITON)
	$(PYTEST) $(ON_TWO_CORES) -m "kernel or exhaustive"
	$(PYTEST) $(ON_TWO_CORES) tests/kernels -m exhaustive
	$(ON_MOCK_GPUS) $(PYTEST) $(ON_TWO_CORES) tests/first_order/test_pretrained.py -m exhaustive
	PYTHONPATH=$(OLDEST_TRITON) $(ON_MOCK_GPUS) $(PYTEST) $(ON_TWO_CORES) tests/first_order/test_pretrained.py

bench: $(VENV)/.bench
	$(RUN) -m bench

# It installs nothing, so that it needs no network. Without a virtual environment it uses $(PYTHON).
gpu-check:
	$(or $(wildcard $(RUN)),$(PYTHON)) -m bench.gpu_check

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@

$(OLDEST_TRITON): | $(VENV)/.dev
	$(RUN) -m pip install --quiet --no-deps --target $@ triton==3.6.0
