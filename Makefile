PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-gpu lint bench bench-cold

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/labelfleet demo --out runs/demo --overwrite

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# Every path that uses CUDA, with random weights. It fails where there is no GPU.
test-gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	$(BIN)/python -m pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/peers: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[peers]'
	touch $@

# These need LABELFLEET_DATA; see docs/benchmarks.md.
bench: .venv/peers
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.heads
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.columns business speed
	$(BIN)/python benchmarks/chains.py
	$(BIN)/python -m benchmarks.starts
	$(BIN)/python -m benchmarks.growth

bench-cold: .venv/peers
	$(BIN)/python -m benchmarks.cold
