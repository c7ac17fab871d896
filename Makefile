PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup lint test

setup: .venv/.ready

.venv/.ready: setup.py dev/requirements.txt dev/requirements-ros.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e . -r dev/requirements.txt -r dev/requirements-ros.txt
	dev/build-vision-msgs .venv
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest
