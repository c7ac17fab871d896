PYTHON ?= python3
BIN := .venv/bin
# Sourcing another ROS 2, or none, makes the environment again.
READY := .venv/.ready$(ROS_DISTRO:%=-%)

# For `make demo`. Only the command line sets them, and they reach the shell as text.
export MODEL = detr_r50
export INPUT =

.PHONY: setup demo lint test

setup: $(READY)

$(READY): setup.py dev/setup $(wildcard dev/requirements*.txt)
	@dev/setup $(PYTHON) .venv
	@touch $@

demo: setup
	@$(BIN)/tkdnn demo -- "$$MODEL" $${INPUT:+"$$INPUT"}

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pytest plugins of a sourced ROS 2 do not load under a current pytest, and no test needs them.
test: lint
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest $(TESTS)
