PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/.lab
	exec $(BIN)/tidegate-lab up

test: .venv/.dev
	$(BIN)/pytest -n 3

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One stamp for each extra, remade when the dependencies change.
.venv/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
