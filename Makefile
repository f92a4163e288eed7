PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-system fuzz lint docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/pytest --ignore tests/system

# Needs root, for network namespaces, and the programs that .ci/system-packages installs.
test-system: $(INSTALLED)
	$(BIN)/pytest tests/system

# Not part of CI. Findings are kept in build/fuzz until the next run.
FUZZ_SECONDS ?= 1800
fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	rm -f build/fuzz/finding-*
	$(BIN)/python fuzz/run.py -max_total_time=$(FUZZ_SECONDS)
	! ls build/fuzz/finding-* 2>/dev/null

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/flags.md is made from the settings' declarations; a test checks that it is current.
docs: $(INSTALLED)
	$(BIN)/python -m forerun.cli.reference > docs/flags.md
