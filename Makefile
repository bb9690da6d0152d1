PYTHON ?= python3
BIN := .venv/bin
# FBGEMM has wheels for Linux only.
PARALLEL := $(if $(filter Linux,$(shell uname -s)),sharded,ddp)
TORCHRUN := $(BIN)/torchrun --nproc_per_node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1
DEMO := launch/train.py parallel=$(PARALLEL) device=cpu train.epochs=8 overwrite=true

.PHONY: install demo test lint docs

install: .venv/installed
ifeq ($(PARALLEL),ddp)
	@echo "FBGEMM has no wheel for this system, so parallel=ddp is used in place of parallel=sharded."
endif

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[cpu,dev]'
ifeq ($(PARALLEL),sharded)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps torchrec==1.8.0
endif
	touch $@

demo: install
	OMP_NUM_THREADS=1 $(TORCHRUN) $(DEMO) method=invcf out=runs/demo-invcf
	OMP_NUM_THREADS=1 $(TORCHRUN) $(DEMO) method=tide out=runs/demo-tide

# The tests start many processes, each of which would compile the sources where Python may not keep its bytecode.
test: install
	$(BIN)/python -m compileall -q distrib benchmarks
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build --site-dir build/site
