PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each TRL trainer would report itself to the Hub.
export HF_HUB_DISABLE_TELEMETRY = 1
# pip compiles nothing, and Python keeps the bytecode of what the tests import.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := install --quiet --no-compile

# The tests that compare kernels with the oracle run again uncompiled, where a bad index raises.
UNJITTED := tests/packers/test_packers.py tests/packers/test_fewest.py \
	tests/balance/test_balance.py tests/kernels/test_lists.py
TWO_AT_ONCE := -n 2 --dist loadfile -p no:benchmark
CORE := arrow balance/test_balance.py cli/test_cli.py cli/test_reading.py context core/test_inputs.py \
	core/test_layout.py kernels packers plans/test_plan.py plans/test_reports.py test_stream.py \
	test_trees.py test_tune.py
# What `make check` runs: these files whole, and a few of the tests that need a model.
CHECKED := $(patsubst %,tests/%.py,packers/test_packers balance/test_balance plans/test_stored \
	torch/data/test_collator torch/data/test_sampler torch/batch/test_microbatches cli/test_cli) \
	tests/torch/model/test_enabling.py::test_reward_models_and_critics \
	tests/torch/trainers/test_pack_trainer.py::test_a_mixture_of_experts_is_regrouped \
	tests/torch/trainers/test_mixin.py::test_the_gradient_does_not_depend_on_the_split \
	tests/torch/trainers/test_mixin.py::test_a_resumed_run_resumes_exactly_and_under_a_third_plan
# The tests that use a GPU where there is one. `make test` runs the second list on simulated ones.
SIMULATED := PACKING_DEVICES=1 $(BIN)/pytest -q -p tests.support.on_device $(TWO_AT_ONCE)
ON_A_GPU := $(patsubst %,tests/torch/model/test_%.py,attention enabling computing_less) \
	$(patsubst %,tests/torch/trainers/test_%.py,compare computing_less random_runs)
ON_A_GPU_IN_CI := tests/gpu/test_step_counts.py tests/torch/model/test_computing_less.py \
	tests/torch/trainers/test_pack_trainer.py::test_the_same_weights_and_logs_from_fewer_tokens[dpo] \
	tests/torch/trainers/test_compare.py::test_in_bfloat16_rounding_is_the_yardstick[grpo]
# QUICK=1 keeps `make test` under 30 minutes on a slow machine. It leaves out these, and coverage.
LONG := test_as_the_rows_vary or test_with_a_compiled_model or test_lightning_on_two_ranks \
	or example_learns or test_a_random_run or test_eight_processes or test_a_fork_during \
	or test_context_parallel_shards or test_rows_of_several_blocks

.PHONY: demo check test test-gpu test-verl test-stacks lint bench bench-verl bench-quick report clean

demo: $(VENV)/.base
	$(BIN)/packing compare

# Property tests try a tenth of their examples, and the slowest cases are left to `make test`.
check: lint
	PACKING_EXAMPLES=20 $(BIN)/pytest -q --hypothesis-seed=0 $(CHECKED) \
		-k "not (spawn or deep_trees or every_rule_holds)"

# The two environments are built side by side.
test:
	$(MAKE) --jobs=2 lint .venv-verl/.done
	OMP_NUM_THREADS=1 $(BIN)/pytest $(if $(QUICK),-k 'not ($(LONG))',--cov) $(TWO_AT_ONCE)
	OMP_NUM_THREADS=1 $(SIMULATED) $(ON_A_GPU_IN_CI)
	NUMBA_DISABLE_JIT=1 $(BIN)/pytest -q $(TWO_AT_ONCE) $(UNJITTED)
	$(MAKE) test-verl

# verl needs an older transformers than TRL does.
test-verl: .venv-verl/.done
	.venv-verl/bin/pytest -q tests/verl tests/torch/model/test_older_transformers.py

# Every check that needs a real GPU. make test-gpu ARGS="--model NAME" also times that model.
test-gpu: $(VENV)/.test
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('no GPU is visible')"
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/pytest -q $(ON_A_GPU)
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/python -m bench.trainer $(ARGS)

# Other versions and optional libraries, which do not fit CI's time. Each part is a target too.
ON_OLD_TORCH := $(patsubst %,tests/torch/model/test_%.py,attention logprobs trial) \
	tests/torch/trainers/test_pack_trainer.py::test_the_same_weights_and_logs_from_fewer_tokens
OLD_TORCH := stack-torch-2.6.0 stack-torch-2.8.0 stack-torch-2.10.0
STACKS := stack-oldest $(OLD_TORCH) stack-newest stack-kernels stack-deepspeed stack-launchers \
	stack-device
.PHONY: $(STACKS)
$(STACKS): export OMP_NUM_THREADS = 1
test-stacks: $(STACKS)

# The lowest versions that pyproject.toml allows, on Python 3.10, which transformers has left.
stack-oldest: .venv-oldest/.done
	LD_LIBRARY_PATH=$(CURDIR)/.venv-oldest/lib .venv-oldest/bin/pytest -q \
		$(addprefix tests/,$(CORE)) tests/torch/data/test_sampler.py

$(OLD_TORCH): stack-%: .venv-%/.done
	.venv-$*/bin/python -m pytest -q $(ON_OLD_TORCH)

stack-newest: $(VENV)/.test
	rm -rf .venv-newest
	$(OVERLAY) .venv-newest --requirement tests/stacks/newest.txt
	PYTHONPATH=$(CURDIR)/.venv-newest $(BIN)/pytest -q $(TWO_AT_ONCE) tests/torch/trainers

stack-kernels: .venv-kernels/.done
	PYTHONPATH=$(CURDIR)/.venv-kernels TRITON_INTERPRET=1 $(BIN)/pytest -q \
		$(patsubst %,tests/stacks/test_%.py,fla bitsandbytes liger)

stack-launchers: $(VENV)/.test
	$(BIN)/pytest -q tests/stacks/launchers.py

stack-device: $(VENV)/.test
	$(SIMULATED) $(ON_A_GPU)

stack-deepspeed: .venv-deepspeed-0.20.4/.done .venv-deepspeed-0.18.9/.done
	PYTHONPATH=$(CURDIR)/.venv-deepspeed-0.20.4 $(BIN)/pytest -q tests/stacks/test_deepspeed.py
	PYTHONPATH=$(CURDIR)/.venv-deepspeed-0.18.9 $(BIN)/pytest -q tests/stacks/test_deepspeed.py \
		-k offload

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# make bench ARGS=--slow adds the slow cases.
bench: $(VENV)/.test
	mkdir -p .benchmarks
	$(BIN)/pytest bench --benchmark-json=.benchmarks/latest.json $(ARGS)

bench-verl: .venv-verl/.done $(VENV)/.test
	mkdir -p .benchmarks
	.venv-verl/bin/pytest bench/test_verl.py --slow --benchmark-json=.benchmarks/verl.json
	$(BIN)/python -m bench.report .benchmarks/verl.json

bench-quick: $(VENV)/.test
	$(BIN)/pytest -q bench/test_packers.py -m quick --benchmark-quiet

report: $(VENV)/.test
	$(BIN)/python -m bench.report .benchmarks/latest.json

clean:
	rm -rf $(VENV) .venv-* .benchmarks dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --editable .
	touch $@

# torch goes first, so that no other package chooses its version.
$(VENV)/.test: pyproject.toml tests/requirements.txt | $(BIN)/pip
	$(BIN)/pip $(INSTALL) torch==2.13.0
	$(BIN)/pip $(INSTALL) --editable . --requirement tests/requirements.txt
	touch $@

.venv-verl/.done: pyproject.toml tests/verl/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) torch==2.13.0
	$(@D)/bin/pip $(INSTALL) --editable '.[verl]' --requirement tests/verl/requirements.txt
	touch $@

# An overlay is a folder of packages that go before those in $(VENV).
OVERLAY = $(BIN)/pip $(INSTALL) --no-deps --upgrade --target
# PyPI's builds of older torch releases bring CUDA, and conda-forge's do not.
CONDA = micromamba create --quiet --yes --channel conda-forge --prefix

.venv-oldest/.done: pyproject.toml tests/oldest.txt
	rm -rf $(@D)
	$(CONDA) ./$(@D) python=3.10 pip 'pytorch=2.6.0=cpu_generic*' numpy=1.26.4
	$(@D)/bin/pip $(INSTALL) --editable . --requirement tests/oldest.txt
	touch $@

# It has the lowest transformers too, and takes the other packages from $(VENV).
.venv-torch-%/.done: $(VENV)/.test
	rm -rf $(@D)
	$(CONDA) ./$(@D) 'pytorch=$*=cpu_generic*' \
		pip python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
	$(@D)/bin/pip $(INSTALL) --no-deps transformers==5.27.0
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > $$($(@D)/bin/python $(SITE))/rest.pth
	touch $@
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.venv-kernels/.done: tests/stacks/kernels.txt $(VENV)/.test
	$(OVERLAY) $(@D) --requirement $<
	touch $@

.venv-deepspeed-%/.done: $(VENV)/.test
	$(OVERLAY) $(@D) hjson msgpack py-cpuinfo einops ninja
	PYTHONPATH=$(CURDIR)/$(@D) DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(OVERLAY) $(@D) \
		--no-build-isolation deepspeed==$*
	touch $@
