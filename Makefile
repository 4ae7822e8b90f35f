PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-cluster lint servers bytecode bench soak

demo: .venv/.installed
	$(BIN)/fleetctl demo

test: lint servers bytecode
	$(BIN)/pytest -n 3 --dist worksteal

test-cluster: servers bytecode
	scripts/get-servers.sh cluster
	$(BIN)/pytest tests/cluster

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

servers: | $(BIN)/pip # both may call apt
	scripts/get-servers.sh

# Tests start fleetctl hundreds of times. Under PYTHONDONTWRITEBYTECODE each start would compile it.
bytecode: .venv/.installed-dev
	$(BIN)/python -m compileall -q agent cli collector core cost rules

bench: servers bytecode
	$(BIN)/python -m benchmarks

soak: servers bytecode
	$(BIN)/python -m tests.soak

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/apt-install.sh python3-venv
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
