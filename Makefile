PYTHON ?= python3
BIN := .venv/bin
NATIVE := pbbackend/ipc/native
WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Werror

.PHONY: demo test lint bench bench-calls bench-tracking bench-federation install

demo: install
	$(BIN)/pbbackend demo

test: .venv/.dev install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	include=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
	for source in $(NATIVE)/*.c; do \
		$(CC) -std=gnu11 -D_GNU_SOURCE=1 -O2 $(WARNINGS) -isystem "$$include" -c $$source -o /dev/null || exit 1; \
	done

bench: .venv/.dev install
	$(BIN)/python benchmarks/log_throughput.py

bench-calls: .venv/.dev install
	$(BIN)/python benchmarks/ipc_round_trip.py

bench-tracking: .venv/.dev install
	$(BIN)/python benchmarks/tracking.py

bench-federation: .venv-peers/.installed install
	$(BIN)/python benchmarks/federation.py

install: .venv/.built

.venv/.torch: constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	touch $@

.venv/.built: .venv/.torch pyproject.toml setup.py $(wildcard $(NATIVE)/*)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[tensorboard]'
	touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench,mlflow,ray,report,serve,tensorboard,wandb]'
	touch $@ .venv/.built

.venv-peers/.installed: constraints.txt benchmarks/requirements-peers.txt
	$(PYTHON) -m venv .venv-peers
	echo '*' > .venv-peers/.gitignore
	.venv-peers/bin/pip install --quiet --constraint constraints.txt torch
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/requirements-peers.txt
	touch $@
