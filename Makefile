# Every target installs what it needs into .venv first. VENV=... and PYTHON=... choose others.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e

.PHONY: demo install test lint test-slow test-gpu chaos bench bench-engine bench-fidelity \
	bench-pipeline bench-gpu bench-loader bench-clip bench-plan bench-families

demo: $(VENV)/.demo
	$(BIN)/shardtok demo

install: $(VENV)/.dev

# The tests start hundreds of processes. Compiling first saves each from doing so where
# PYTHONDONTWRITEBYTECODE is set, as it is in many containers.
test: lint
	$(BIN)/python -m compileall -q pipeline tests/support
	$(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test-slow: install
	$(BIN)/pytest -m slow

chaos: install
	$(BIN)/python benchmarks/chaos.py --seed 1 --seed 2 --seed 3 --seed 4

bench: bench-engine bench-fidelity bench-pipeline

bench-engine bench-fidelity bench-pipeline bench-loader bench-plan bench-families: bench-%: install
	$(BIN)/python benchmarks/$*.py

bench-clip: install
	$(BIN)/python benchmarks/clip_filter.py
	$(BIN)/python benchmarks/clip_openvino.py

# These two install nothing, so that they run in a GPU image with the PyTorch that it has.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.dev),$(BIN)/python,$(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu -m gpu

bench-gpu:
	$(GPU_PYTHON) -u benchmarks/engine.py --device cuda

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and \
		sys.exit("shardtok needs Python 3.11 or later. Name one with PYTHON=python3.11.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	touch $@
