PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
FLOWER ?= --constraint constraints-flower.txt flwr
# Only Python 3.12 has wheels of every peer of the log's benchmark.
BENCH_PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))
BIN := $(VENV)/bin
CORE := pbbackend/_core
C_FILES := $(wildcard $(CORE)/*.c $(CORE)/*/*.[ch])
WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Werror

.PHONY: demo test test-wheel test-git test-oldest lint soak install
.PHONY: bench bench-calls bench-tracking bench-federation bench-papers bench-ray bench-scaling bench-serving
.NOTPARALLEL:

demo: install
	$(BIN)/pbbackend demo

# Three on two cores, because many tests spend their time waiting.
test: $(VENV)/.dev install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-wheel: $(VENV)/.dev install
	$(BIN)/python -m pytest tests/install/test_wheel.py

test-git: $(VENV)/.dev install
	$(BIN)/python -m pytest tests/install/test_git.py

# Flower needs newer libraries than our lower bounds.
test-oldest:
	mkdir -p .venv-oldest
	$(PYTHON) tests/install/oldest.py > .venv-oldest/constraints.txt
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=.venv-oldest/constraints.txt FLOWER=

lint: $(VENV)/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	include=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
	for source in $(filter %.c,$(C_FILES)); do \
		$(CC) -std=gnu11 -D_GNU_SOURCE=1 -O2 $(WARNINGS) -I$(CORE) -isystem "$$include" -c $$source -o /dev/null || exit 1; \
	done

soak: $(VENV)/.dev install
	$(BIN)/python benchmarks/soak.py

bench: .venv-bench/.built
	.venv-bench/bin/python benchmarks/log_throughput.py

bench-calls: $(VENV)/.dev install
	$(BIN)/python benchmarks/ipc_round_trip.py

bench-tracking: $(VENV)/.dev install
	$(BIN)/python benchmarks/tracking.py

bench-papers: $(VENV)/.dev install
	$(BIN)/python benchmarks/papers.py

bench-scaling: $(VENV)/.dev install
	$(BIN)/python benchmarks/scaling.py

bench-serving: $(VENV)/.dev install .venv-triton/.installed
	$(BIN)/python benchmarks/serving.py --triton .venv-triton

bench-federation: .venv-peers/.installed install
	$(BIN)/python benchmarks/federation.py

bench-ray: .venv-peers/.with-ours
	.venv-peers/bin/python benchmarks/on_ray.py

# Where Python may not write bytecode, each process would otherwise compile the package anew.
install: $(VENV)/.built
	$(BIN)/python -m compileall -q pbbackend stub benchmarks tests/support

$(VENV)/.torch: $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) torch
	touch $@

# A folder's own time tells of a source that was removed or renamed.
$(VENV)/.built: $(VENV)/.torch pyproject.toml setup.py $(CORE)/ipc $(CORE)/log $(C_FILES)
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[report,tensorboard]'
	touch $@

ifeq ($(wildcard $(CORE)/native.*.so),)
$(shell rm -f $(VENV)/.built)
endif

$(VENV)/.dev: $(VENV)/.torch pyproject.toml constraints-flower.txt
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) $(FLOWER) \
		--editable '.[dev,bench,mlflow,privacy,ray,report,serve,tensorboard,wandb]'
	touch $@ $(VENV)/.built

# The log needs no torch. A peer that cannot be installed is left out, and the benchmark says so.
.venv-bench/.installed: pyproject.toml benchmarks/requirements-log.txt
	$(BENCH_PYTHON) -m venv --clear .venv-bench
	.venv-bench/bin/python benchmarks/logbench/requirements.py > .venv-bench/requirements.txt
	.venv-bench/bin/pip install --quiet --requirement .venv-bench/requirements.txt
	grep -v '^#' benchmarks/requirements-log.txt | while read -r peer; do \
		.venv-bench/bin/pip install --quiet --only-binary :all: "$$peer" || true; \
	done
	touch $@

.venv-bench/.built: .venv-bench/.installed setup.py $(CORE)/ipc $(CORE)/log $(C_FILES)
	.venv-bench/bin/pip install --quiet --no-deps --editable .
	touch $@

.venv-peers/.installed: constraints.txt benchmarks/requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/requirements-peers.txt
	touch $@

# One cluster serves Flower and pbbackend, so they need one environment.
.venv-peers/.with-ours: .venv-peers/.installed pyproject.toml setup.py $(C_FILES)
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# NVIDIA's wheel holds the real Triton server, whose Python backend needs numpy 1 and a Python with a shared library.
.venv-triton/.installed:
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/pip install --quiet --no-deps nvidia-pytriton==0.7.0 'numpy<2'
	touch $@
