PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
BENCH_VENV ?= .venv-bench
# For example: make test DATABASES="sqlite postgres" PYTEST_ARGS="-x -k lookup"
DATABASES ?=
PYTEST_ARGS ?=
BENCH_ARGS ?=

BIN = $(abspath $(VENV))/bin

# Container images often set this, and then every process compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test check lint docs static-checks style types example-types layers format venv \
	mysqlclient clusters demo serve bench

test: mysqlclient
	@$(MAKE) --no-print-directory --jobs=2 static-checks docs
	$(BIN)/python -m tests.harness.matrix $(DATABASES) --pytest="$(PYTEST_ARGS)"

clusters: mysqlclient
	$(BIN)/pytest --database=postgres tests/clusters $(PYTEST_ARGS)
	$(BIN)/pytest --database=mariadb tests/clusters $(PYTEST_ARGS)

check: lint
	$(BIN)/python -m tests.harness.matrix --quick $(DATABASES)

lint: venv
	@$(MAKE) --no-print-directory --jobs=2 static-checks

# Apart from `lint` so that tox can run it in an environment of its own.
static-checks: style types example-types layers

style:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types:
	$(BIN)/mypy

example-types:
	cd example_project && DJANGO_SETTINGS_MODULE=config.settings \
		$(BIN)/mypy --config-file ../tox.ini .

layers:
	$(BIN)/lint-imports --no-logo

# From scratch, since a cached page would not repeat its warnings.
docs: venv
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet docs build/docs

format: venv
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

venv: $(VENV)/.installed

# Most of what is installed is never imported, and Python compiles the rest on first use.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "pip>=25.1"
	$(BIN)/pip install --quiet --no-compile --editable . --group dev
	touch $@

# Tried on every run, so that installing the headers later is enough. If it cannot be built, the
# test run reports MariaDB as skipped.
mysqlclient: venv
	@if $(BIN)/python -c "import MySQLdb" 2>/dev/null; then :; \
	elif pkg-config --exists libmariadb 2>/dev/null || pkg-config --exists mysqlclient 2>/dev/null; \
	then $(BIN)/pip install --quiet --editable ".[mysql]" || echo "mysqlclient failed to build."; \
	else echo "Not building mysqlclient: it needs pkg-config and libmariadb-dev."; fi

demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python example_project/manage.py demo

serve: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python example_project/manage.py serve $(if $(PORT),--port $(PORT))

$(DEMO_VENV)/.installed: pyproject.toml Makefile
	test -x $(DEMO_VENV)/bin/pip || $(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable ".[tasks]" uvicorn
	touch $@

bench: $(BENCH_VENV)/.installed
	@$(MAKE) --no-print-directory --old-file=venv mysqlclient BIN=$(abspath $(BENCH_VENV))/bin
	$(BENCH_VENV)/bin/python -m benchmarks $(BENCH_ARGS)

$(BENCH_VENV)/.installed: pyproject.toml
	test -x $(BENCH_VENV)/bin/pip || $(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install --quiet "pip>=25.1"
	$(BENCH_VENV)/bin/pip install --quiet --editable . --group bench
	touch $@
