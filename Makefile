PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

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

.PHONY: demo check test test-oldest lint bench bench-quick report clean

demo: $(VENV)/.base
	$(BIN)/packing compare

# Property tests try a tenth of their examples, and the slowest cases are left to `make test`.
check: lint
	PACKING_EXAMPLES=20 $(BIN)/pytest -q --hypothesis-seed=0 $(CHECKED) \
		-k "not (spawn or deep_trees or every_rule_holds)"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --cov $(TWO_AT_ONCE)
	NUMBA_DISABLE_JIT=1 $(BIN)/pytest -q $(TWO_AT_ONCE) $(UNJITTED)

# The lowest versions that pyproject.toml allows. Ray and the trainers need newer ones.
OLDEST_PYTHON ?= python3.10
test-oldest:
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable . --requirement tests/oldest.txt
	.venv-oldest/bin/pytest -q $(addprefix tests/,$(CORE))

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# make bench ARGS=--slow adds the slow cases.
bench: $(VENV)/.test
	mkdir -p .benchmarks
	$(BIN)/pytest bench --benchmark-json=.benchmarks/latest.json $(ARGS)

bench-quick: $(VENV)/.test
	$(BIN)/pytest -q bench/test_packers.py -m quick --benchmark-quiet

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
