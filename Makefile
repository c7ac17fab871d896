PYTHON ?= python3
BIN := .venv/bin
# Whose wheels stand in where no ROS 2 is sourced: jazzy or kilted.
export ROS_WHEELS ?= jazzy
# Sourcing another ROS 2, or none, makes the environment again, and so do other wheels.
READY := .venv/.ready$(ROS_DISTRO:%=-%)$(patsubst %,-%-wheels,$(filter-out jazzy,$(ROS_WHEELS)))
TOOLS := .venv/.tools
# The node's tests mostly wait, so even two cores gain from a third process.
WORKERS ?= 3
# Many containers set this, and each of the tests' processes would then compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# For `make demo`. Only the command line sets them, and they reach the shell as text.
export MODEL = detr_r50
export INPUT =

.PHONY: setup demo lint loops test

setup: $(TOOLS)

$(READY): setup.py dev/setup $(wildcard dev/requirements-ros*.txt dev/*_msgs/msg/*.msg)
	@dev/setup $(PYTHON) .venv
	@touch $@

$(TOOLS): $(READY) dev/requirements.txt
	@echo "Installing the test tools, which takes a minute."
	@$(BIN)/python -m pip install --disable-pip-version-check --quiet -r dev/requirements.txt
	@touch $@

demo: $(READY)
	@$(BIN)/tkdnn demo -- "$$MODEL" $${INPUT:+"$$INPUT"}
	@[ -n "$$INPUT" ] || $(BIN)/tkdnn demo --objects

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# They are compiled before the tests, or each of their processes would do that for itself.
loops: setup
	$(BIN)/python -c 'from tkdnn_ros.options import Options, PipelineOptions; from tkdnn_ros.pipeline.warm_up import WarmUp; \
	WarmUp([PipelineOptions(locate="cloud")], Options()).run()'

# The pytest plugins of a sourced ROS 2 do not load under a current pytest, and no test needs them.
# OpenBLAS's threads spin as each of the tests' many processes starts.
test: setup
	$(MAKE) --no-print-directory -j 2 lint loops
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -p xdist -n $(WORKERS) --dist worksteal $(TESTS)
