PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)

.PHONY: install demo test test-slow test-exhaustive lint figures

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The demo needs no development tools, and kernels for this processor alone.
$(BIN)/outrider:
	$(PYTHON) -m venv .venv
	OUTRIDER_CPU=native $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable .

demo: $(BIN)/outrider
	$(BIN)/outrider generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --temperature 0 \
		--max-tokens 96 --prompt "Why is the sky blue?"

# One thread a test process: there is a process for each core. tests/tiers.py divides the tests.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist loadgroup

test: install
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: install
	$(PYTEST) -m slow

test-exhaustive: install
	$(PYTEST) -m exhaustive

# Runs every command of docs/performance.md in order, in the folder `figures`. That page says what PEERS holds.
figures: install
	$(if $(PEERS),,$(error give the folder of the peers, as in: make figures PEERS=~/peers))
	mkdir -p figures && cd figures && PATH="$(CURDIR)/$(BIN):$$PATH" PEERS="$(abspath $(PEERS))" \
		bash -ex -c "$$(awk '/^```/ { inside = /sh$$/; next } inside' ../docs/performance.md)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
