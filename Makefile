PYTHON ?= python3
PYTHONS ?= python3.12 python3.13
BIN := .venv/bin
CORE := pbbackend/_core
C_FILES := $(wildcard $(CORE)/*.c $(CORE)/*/*.[ch])
WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Werror

.PHONY: demo test test-wheel test-git test-pythons lint soak install
.PHONY: bench bench-calls bench-tracking bench-federation bench-ray
.NOTPARALLEL:

demo: install
	$(BIN)/pbbackend demo

# Three on two cores, because many tests spend their time waiting.
test: .venv/.dev install
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile

test-wheel: .venv/.dev install
	$(BIN)/python -m pytest tests/install/test_wheel.py

test-git: .venv/.dev install
	$(BIN)/python -m pytest tests/install/test_git.py

test-pythons: .venv/.dev install
	PYTHONPATH=tests $(BIN)/python tests/install/other_pythons.py $(PYTHONS)

lint: .venv/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	include=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
	for source in $(filter %.c,$(C_FILES)); do \
		$(CC) -std=gnu11 -D_GNU_SOURCE=1 -O2 $(WARNINGS) -I$(CORE) -isystem "$$include" -c $$source -o /dev/null || exit 1; \
	done

soak: .venv/.dev install
	$(BIN)/python benchmarks/soak.py

bench: .venv/.dev install
	$(BIN)/python benchmarks/log_throughput.py

bench-calls: .venv/.dev install
	$(BIN)/python benchmarks/ipc_round_trip.py

bench-tracking: .venv/.dev install
	$(BIN)/python benchmarks/tracking.py

bench-federation: .venv-peers/.installed install
	$(BIN)/python benchmarks/federation.py

bench-ray: .venv-peers/.with-ours
	.venv-peers/bin/python benchmarks/on_ray.py

install: .venv/.built

.venv/.torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	touch $@

# A folder's own time tells of a source that was removed or renamed.
.venv/.built: .venv/.torch pyproject.toml setup.py $(CORE)/ipc $(CORE)/log $(C_FILES)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[tensorboard]'
	touch $@

ifeq ($(wildcard $(CORE)/native.*.so),)
$(shell rm -f .venv/.built)
endif

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench,mlflow,ray,report,serve,tensorboard,wandb]'
	touch $@ .venv/.built

.venv-peers/.installed: constraints.txt benchmarks/requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	echo '*' > .venv-peers/.gitignore
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/requirements-peers.txt
	touch $@

# One cluster serves Flower and pbbackend, so they need one environment. Flower's cap on typer is for its own
# command line, which is not used.
.venv-peers/.with-ours: .venv-peers/.installed pyproject.toml setup.py $(C_FILES)
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --no-warn-conflicts --editable .
	touch $@
