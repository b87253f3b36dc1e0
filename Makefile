PYTHON ?= python3
JOBS ?= 2
MODE ?= engine
SHAPE ?= arxiv
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --only-binary :all: --constraint constraints.txt --editable
LOCAL_SERVERS := PYTHONPATH=deploy $(PYTHON) -m local_servers
BENCHMARK := PYTHONPATH=deploy:tests:benchmarks $(BIN)/python
COMPOSE ?= docker compose

.PHONY: help demo test test-install lint generated speed bench stress paper up down services services-stop python-version

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/installed ## Classify a stream; needs only Python
	$(BIN)/rsm demo

test: $(VENV)/installed-dev ## Run the tests, with their own Kafka and Redis
	$(BIN)/python -c 'from rsm_stream.engine.classifier import compile_kernels; compile_kernels()'
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile

test-install: $(VENV)/installed-dev ## Install a wheel, a git URL and the image's steps afresh, and run each
	$(BIN)/pytest -m install

lint: $(VENV)/installed-dev ## Check style, formatting, layers and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

generated: $(VENV)/installed-dev ## Regenerate the dashboard, the JSON Schemas and the table of metrics
	PYTHONPATH=deploy $(BIN)/python -m generated

speed: $(VENV)/installed-dev ## Compare throughput with a baseline: MODE=engine|stream|service SHAPE=arxiv|million|small
	$(BENCHMARK) -m speed $(MODE) $(SHAPE)

bench: $(VENV)/installed-dev ## Measure speed, latency and memory, for docs/performance.md
	$(BENCHMARK) -m bench $(FIGURES)

stress: $(VENV)/installed-dev ## Measure a hub, churn, a takeover and huge cardinalities (Linux)
	$(BENCHMARK) benchmarks/stress.py

paper: $(VENV)/installed-dev ## Regenerate the tables and figures of docs/paper.md from the graphs in GRAPH_DATA_DIR
	$(BENCHMARK) -m paper

up: deploy/.env ## Start Kafka, Redis, a worker, a stream, Prometheus and Grafana in Docker
	cd deploy && $(COMPOSE) up --build --detach
	@echo "The dashboard is at http://127.0.0.1:3000 and the explorer at http://127.0.0.1:8000; its token is in deploy/.env."

down: ## Stop them; their data stays in Docker's volumes
	cd deploy && $(COMPOSE) down

deploy/.env:
	@set -e; umask 077; { \
		echo COMPOSE_PROJECT_NAME=rsm-stream; \
		for name in RSM_HTTP_TOKEN REDIS_PASSWORD GRAFANA_PASSWORD; do \
			echo "$$name=$$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')"; \
		done; } >$@

services: python-version ## Start Kafka on 127.0.0.1:9092 and Redis on 127.0.0.1:6379
	@$(LOCAL_SERVERS) start

services-stop: python-version ## Stop them; their data stays in .services/
	@$(LOCAL_SERVERS) stop

python-version:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "rsm-stream needs Python 3.15, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo 'older or missing')."; \
		echo "Install one and name it, as in: make demo PYTHON=python3.15"; \
		exit 1; } >&2

# venv installs pip last, so an incomplete environment is recreated, as is one from before a Python upgrade.
$(BIN)/pip: .python-version
	@$(MAKE) --no-print-directory python-version
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/installed
