# Each target sets up .venv first. The torch for development is pinned; the package accepts 2.11 and later.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start hundreds of Pythons, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-versions suite lint bench

demo: $(VENV)/.core
	$(BIN)/fsdpkit demo

test: lint suite

suite: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

# The oldest torch that is supported, and the newest there is. The second is looked up anew each time.
test-versions:
	$(MAKE) suite VENV=.venv-oldest TORCH=torch==2.11.0
	rm -f .venv-newest/.core
	$(MAKE) suite VENV=.venv-newest TORCH=torch

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev .venv-torchfix
	for name in step interfaces scale split simulator rehearsal_start planner meta_load racing_saves async_save; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done
	$(BIN)/python benchmarks/killed_saves.py --kinds all
	$(BIN)/python benchmarks/check.py .venv-torchfix/bin/torchfix

.venv-torchfix:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torchfix==0.7.0

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade "$(TORCH)" --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
