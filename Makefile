# Each target installs what it needs into .venv. To use an environment of your own: make test VENV=path
VENV ?= .venv
PYTHON ?= python3
RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -p no:benchmark
SIMULATORS := tests/simulators
ON_PTXSIM := PYTHONPATH=$(SIMULATORS) $(PYTEST) -p ptxsim.plugin
ON_MOCK_GPUS := $(SIMULATORS)/cudasim/run --gpus 2

.PHONY: test test-slow simulate bench gpu-check lint

test: $(VENV)/.dev
	$(PYTEST) -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -n 2 --dist worksteal -m slow

# Everything that can be checked of the kernels without a GPU. It needs Linux, gcc and a CUDA 13 build of PyTorch.
simulate: $(VENV)/.dev
	$(ON_PTXSIM) $(SIMULATORS)/ptxsim/selftest.py --noconftest
	$(ON_MOCK_GPUS) $(PYTEST) $(SIMULATORS)/cudasim/selftest.py --noconftest
	$(PYTEST) -n 2 --dist worksteal tests/compiled
	$(ON_PTXSIM) -n 2 --dist worksteal -m kernel --ignore tests/stacks  # ranks interpret in their own processes
	$(ON_MOCK_GPUS) --lag $(PYTEST) -n 2 tests/test_gpu.py tests/test_pretrained.py tests/kfac/test_values.py
	$(ON_MOCK_GPUS) $(PYTEST) tests/stacks/test_gpus.py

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
