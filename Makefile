PYTHON ?= python3
VENV ?= .venv
STACKS ?= .stacks
SEED ?= 1
TORCH := 2.13.0
RUN := $(VENV)/bin/python
INSTALL := $(RUN) -m pip install --quiet torch==$(TORCH)

.PHONY: demo test lint matrix series soak stacks bench

demo: $(VENV)/.base
	@$(RUN) examples/demo.py

# The suite with the overrides; the root tests on stock torch; the first patch's own tests.
test: export TEST_QUICK ?= 1
test: $(VENV)/.test
	$(RUN) -m pytest -q
	TEST_TARGET=stock $(RUN) -m pytest -q test/fsdp1/test_root.py
	$(RUN) tools/series.py test 1 --own-tests-only

lint: $(VENV)/.test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache

# VERSIONS="2.6.0 latest" picks some.
matrix: $(VENV)/.uv
	$(RUN) -m tools.matrix $(VERSIONS)

# PATCHES="1 all" picks some.
series: $(VENV)/.uv
	$(RUN) -m tools.matrix --patches $(PATCHES)

# SEED=100 draws other programs.
soak: $(VENV)/.test
	PYTHONPATH=test:. $(RUN) -m any_order.soak --seed $(SEED)

# CASES="titan sft_lora" picks some.
stacks: $(STACKS)/.installed
	PYTHONPATH=test:$(STACKS)/packages $(RUN) -m stacks $(CASES)

bench: $(VENV)/.base
	$(RUN) -m benchmarks.run

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: setup.py | $(RUN)
	$(INSTALL) numpy --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) --editable ".[test,test-libraries,lint]"
	@touch $@

$(VENV)/.uv: | $(RUN)
	$(RUN) -m pip install --quiet uv
	@touch $@

$(STACKS)/.installed: test/stacks/requirements.txt | $(VENV)/.test
	rm -rf $(STACKS)/packages
	$(RUN) -m pip install --quiet --no-deps --target $(STACKS)/packages --requirement $<
	@touch $@
