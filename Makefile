# Each target installs what it needs into .venv. To use an environment of your own: make test VENV=path
VENV ?= .venv
PYTHON ?= python3
RUN := $(VENV)/bin/python

.PHONY: test bench lint

test: $(VENV)/.dev
	$(RUN) -m pytest -n 2 -p no:benchmark

bench: $(VENV)/.bench
	$(RUN) -m bench

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
