# Each target installs what it needs, into .venv or a folder named .venv-*.
# pyproject.toml lists the markers that choose the tests, and the groups of versions.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each TRL trainer would report itself to the Hub.
export HF_HUB_DISABLE_TELEMETRY = 1
# pip compiles nothing, and Python keeps the bytecode of what the tests import.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := install --quiet --no-compile

TWO_AT_ONCE := -q -n 2 --dist loadfile -p no:benchmark
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(TWO_AT_ONCE)
# In the environment that a target depends on.
ITS_PYTEST = OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest $(TWO_AT_ONCE)

# What CI runs after `make test`, and what is left for `make test-all`.
IN_CI := test-frameworks test-verl test-megatron test-lowest test-old-trl test-uncompiled
OLD_TORCH := test-torch-2.6.0 test-torch-2.8.0 test-torch-2.10.0
STACKS := test-verl-long test-lowest-long test-beside-vllm test-oldest $(OLD_TORCH) test-newest \
	test-kernels test-deepspeed test-simulated-gpu

.PHONY: demo lint test test-others test-all test-coverage test-resolving test-gpu $(IN_CI) $(STACKS) \
	bench bench-verl bench-megatron bench-quick report clean

demo: $(VENV)/.base
	$(BIN)/packing compare

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint
	$(PYTEST) -m "not long and not frameworks"

test-others: $(IN_CI)

test-all: lint test-coverage $(filter-out test-frameworks,$(IN_CI)) $(STACKS)

test-coverage: $(VENV)/.dev
	$(PYTEST) --cov

test-frameworks: $(VENV)/.dev
	$(PYTEST) -m frameworks tests

test-resolving: $(VENV)/.dev
	$(PYTEST) -m resolving tests

test-verl: .venv-on-verl/.done
	$(ITS_PYTEST) -m "verl and not long" tests

test-verl-long: .venv-on-verl/.done
	$(ITS_PYTEST) -m "verl and long" tests

# PACKING_SLIME and PACKING_MILES may name checkouts of those two.
test-megatron: .venv-megatron/.done
	PYTHONPATH=$(CURDIR)/$(<D) $(PYTEST) -m megatron tests

test-uncompiled: $(VENV)/.dev
	NUMBA_DISABLE_JIT=1 $(PYTEST) -m uncompiled tests

# TRL 1.15's head runs on a CPU only in Triton's interpreter.
test-lowest: .venv-lowest/.done
	TRITON_INTERPRET=1 $(ITS_PYTEST) -m "versions and not long and not slow_in_interpreter" tests

test-lowest-long: .venv-lowest/.done
	TRITON_INTERPRET=1 $(ITS_PYTEST) -m "slow_in_interpreter and not long" tests

test-old-trl: .venv-old-trl/.done
	$(ITS_PYTEST) -m old_trl tests

test-beside-vllm: .venv-beside-vllm/.done
	$(ITS_PYTEST) -m "versions and not long" tests

# It installs anew each time, to meet the latest releases.
test-newest:
	$(MAKE) --always-make .venv-newest/.done
	OMP_NUM_THREADS=1 .venv-newest/bin/pytest $(TWO_AT_ONCE) -m versions tests

test-kernels: .venv-kernels/.done
	PYTHONPATH=$(CURDIR)/$(<D) TRITON_INTERPRET=1 $(PYTEST) -m kernels tests

test-deepspeed: .venv-deepspeed-0.20.4/.done .venv-deepspeed-0.18.9/.done
	PYTHONPATH=$(CURDIR)/.venv-deepspeed-0.20.4 $(BIN)/pytest -q -m deepspeed tests
	PYTHONPATH=$(CURDIR)/.venv-deepspeed-0.18.9 $(BIN)/pytest -q -m deepspeed -k offload tests

test-oldest: .venv-oldest/.done
	LD_LIBRARY_PATH=$(CURDIR)/$(<D)/lib $(<D)/bin/pytest -q -m planners tests

$(OLD_TORCH): test-%: .venv-%/.done
	$(ITS_PYTEST) -m old_torch tests

test-simulated-gpu: $(VENV)/.dev
	PACKING_DEVICES=1 $(PYTEST) -p tests.support.on_device -m gpu tests

# Every check that needs a real GPU. make test-gpu ARGS="--model NAME" also times that model.
test-gpu: $(VENV)/.dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('no GPU is visible')"
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/pytest -q -m gpu tests
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/python -m bench.trainer $(ARGS)

# make bench ARGS=--slow adds the slow cases.
bench: $(VENV)/.dev
	mkdir -p .benchmarks
	$(BIN)/pytest bench --benchmark-json=.benchmarks/latest.json $(ARGS)

bench-verl: .venv-on-verl/.done $(VENV)/.dev
	mkdir -p .benchmarks
	.venv-on-verl/bin/pytest bench/test_verl.py --slow --benchmark-json=.benchmarks/verl.json
	$(BIN)/python -m bench.report .benchmarks/verl.json

# PACKING_SLIME must name a checkout of slime.
bench-megatron: .venv-megatron/.done
	mkdir -p .benchmarks
	PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/pytest bench/test_megatron.py --slow --benchmark-json=.benchmarks/megatron.json
	$(BIN)/python -m bench.report .benchmarks/megatron.json

bench-quick: $(VENV)/.dev
	$(BIN)/pytest -q bench/test_packers.py -m quick --benchmark-quiet

report: $(VENV)/.dev
	$(BIN)/python -m bench.report .benchmarks/latest.json

clean:
	rm -rf $(VENV) .venv-* .benchmarks dist

# Environments. pip reads dependency groups from 25.1. torch goes before the other packages, so that
# none of them chooses its version.
NEW_PIP := $(INSTALL) "pip>=25.1"
TORCH := $(INSTALL) torch==2.13.0

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(NEW_PIP)
	$(BIN)/pip $(TORCH)
	$(BIN)/pip $(INSTALL) --editable . --group dev
	touch $@

# One group's environment. The rules below it take its place for some names.
.venv-%/.done: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip $(NEW_PIP)
	$(@D)/bin/pip $(TORCH)
	$(@D)/bin/pip $(INSTALL) --editable '.$(EXTRAS)' --group $*
	touch $@
.venv-on-verl/.done: EXTRAS := [verl]

# An overlay is a folder of packages that go before those in $(VENV).
OVERLAY = $(BIN)/pip $(INSTALL) --no-deps --upgrade --target

.venv-kernels/.done: $(VENV)/.dev
	$(OVERLAY) $(@D) --group kernels
	touch $@

.venv-megatron/.done: $(VENV)/.dev
	$(OVERLAY) $(@D) --ignore-requires-python --group megatron
	touch $@

.venv-deepspeed-%/.done: $(VENV)/.dev
	$(OVERLAY) $(@D) --group for-deepspeed
	PYTHONPATH=$(CURDIR)/$(@D) DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(OVERLAY) $(@D) \
		--no-build-isolation deepspeed==$*
	touch $@

# PyPI's builds of older torch releases bring CUDA, and conda-forge's do not.
CONDA = micromamba create --quiet --yes --channel conda-forge --prefix
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.venv-oldest/.done: pyproject.toml
	rm -rf $(@D)
	$(CONDA) ./$(@D) python=3.10 pip 'pytorch=2.6.0=cpu_generic*' numpy=1.26.4
	$(@D)/bin/pip $(NEW_PIP)
	$(@D)/bin/pip $(INSTALL) --editable . --group oldest
	touch $@

# It takes all but torch from $(VENV).
.venv-torch-%/.done: $(VENV)/.dev
	rm -rf $(@D)
	$(CONDA) ./$(@D) 'pytorch=$*=cpu_generic*' \
		python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > $$($(@D)/bin/python $(SITE))/rest.pth
	touch $@
