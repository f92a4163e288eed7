PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
ORDINARY_TESTS := --numprocesses auto --maxprocesses 8 --ignore tests/system --ignore tests/installed
# Every job and model family, resuming, the readers and the promises, without real data or many ranks.
QUICK_TESTS := tests/batching tests/cli tests/cluster tests/console tests/corpus tests/formats \
  tests/models tests/promises tests/settings tests/simulator tests/training \
  tests/commands/test_every_flag.py tests/commands/test_scaling.py tests/dlrm/test_parts.py \
  tests/files/test_text.py tests/files/test_saved_forms.py tests/planning/test_gpt.py
NOT_QUICK := batching/test_mixing batching/test_words cli/test_ending corpus/test_click_schemas \
  corpus/test_scripts corpus/test_store corpus/test_tokenizers corpus/test_vocabulary \
  models/test_fused_attention promises/test_own_tokens training/test_cuda_step training/test_late_reads

.PHONY: install demo test test-quick test-system test-installed test-lowest fuzz gpu lint docs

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
	$(BIN)/pytest $(ORDINARY_TESTS)

test-quick: $(INSTALLED)
	env -u FORERUN_TEST_DATA $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 $(QUICK_TESTS) \
		$(NOT_QUICK:%=--ignore tests/%.py)

# Needs root, for network namespaces, and the programs that .ci/system-packages installs.
test-system: $(INSTALLED)
	$(BIN)/pytest tests/system

# From a wheel and from the last commit, in a clean environment.
test-installed: $(INSTALLED)
	$(BIN)/pytest tests/installed

# Not part of CI: the tests, with the lowest versions that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv build/lowest
	$(PYTHON) tests/installed/lowest_versions.py > build/lowest/constraints.txt
	build/lowest/bin/pip install --quiet --no-compile --constraint build/lowest/constraints.txt --editable '.[dev]'
	build/lowest/bin/python -m pytest $(ORDINARY_TESTS)

# Not part of CI. Findings are kept in build/fuzz until the next run.
FUZZ_SECONDS ?= 1800
fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	rm -f build/fuzz/finding-*
	$(BIN)/python fuzz/run.py -max_total_time=$(FUZZ_SECONDS)
	! ls build/fuzz/finding-* 2>/dev/null

# Not part of CI. It installs nothing, since a GPU machine may have no network, and every stage runs
# even if an earlier one fails. `make gpu DEVICE=cpu` is a small rehearsal.
DEVICE ?= cuda
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_STAGE = PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH HF_HUB_OFFLINE=1 FORERUN_TEST_DEVICE=$(DEVICE) \
	timeout --verbose --kill-after 3 $(1) $(GPU_PYTHON)
# The tests spend their time compiling, on the host.
TEST_WORKERS_cuda := --numprocesses 8 --maxschedchunk 1
REHEARSAL_cpu := --size tiny --vocab_size 999 --length 160 --batch_size 2 --dlrm_batch_size 64 --steps 1
gpu:
	failed=0; \
	$(call GPU_STAGE,100) -m forerun doctor --device $(DEVICE) || failed=1; \
	$(call GPU_STAGE,140) -m pytest --verbose tests/gpu $(TEST_WORKERS_$(DEVICE)) || failed=1; \
	$(call GPU_STAGE,290) benchmarks/gpu_speed.py --device $(DEVICE) --output build/gpu.md \
		$(REHEARSAL_$(DEVICE)) || failed=1; \
	exit $$failed

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The flag reference and the list of promises are made from the code. Tests check both.
docs: $(INSTALLED)
	$(BIN)/python -m forerun.cli.reference > docs/flags.md
	$(BIN)/python tests/promises/surface.py
