PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests that compare kernels with the oracle run again uncompiled, where a bad index raises.
UNJITTED := tests/test_packers.py tests/test_fewest.py tests/test_balance.py

.PHONY: demo test lint bench report clean

demo: $(VENV)/.base
	$(BIN)/packing compare

test: lint
	$(BIN)/pytest
	NUMBA_DISABLE_JIT=1 $(BIN)/pytest -q $(UNJITTED)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# make bench ARGS=--slow adds the slow cases.
bench: $(VENV)/.test
	mkdir -p .benchmarks
	$(BIN)/pytest bench --benchmark-json=.benchmarks/latest.json $(ARGS)

report: $(VENV)/.test
	$(BIN)/python -m bench.report .benchmarks/latest.json

clean:
	rm -rf $(VENV) .benchmarks dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# torch goes first, so that no other package chooses its version.
$(VENV)/.test: pyproject.toml tests/requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable . --requirement tests/requirements.txt
	touch $@
