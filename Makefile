PYTHON ?= python3
VENV := .venv
# With xtuner, and so with the versions that it pins. The core has to work with them too.
PINNED_VENV := .venv-pinned
EXTRAS := dev
# The tests' models are too small to use a second thread, so files run side by side instead.
# tests/conftest.py sets their order.
PYTEST_OPTIONS := --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations=25

# The paths that test-pinned runs. By default all.
PINNED_TESTS :=

MODEL := small
DATA :=
TINY :=
MINUTES :=
# Recipes read these from the environment, so that any file name stays one argument.
export MODEL DATA

.PHONY: quickstart gpu-report docs lint test test-slow test-pinned test-oldest test-all

quickstart: $(VENV)/.installed
	@$(VENV)/bin/python tools/quickstart.py --model "$$MODEL" $${DATA:+--data "$$DATA"}

gpu-report: $(VENV)/.installed
	@$(VENV)/bin/python tools/analysis_tools/gpu_report.py $(if $(filter-out 0,$(TINY)),--tiny) $(if $(MINUTES),--minutes $(MINUTES))

docs: $(VENV)/.installed
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md CONTRIBUTING.md LICENSE configs docs hopmm projects tests tools build/pages
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" mkdocs build

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest $(PYTEST_OPTIONS) -m "not slow"

test-slow: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest $(PYTEST_OPTIONS) -m slow

test-pinned: $(PINNED_VENV)/.installed
	OMP_NUM_THREADS=1 $(PINNED_VENV)/bin/pytest $(PYTEST_OPTIONS) -m "not slow or xtuner" $(PINNED_TESTS)

# The parity tests, on the oldest transformers that `base` supports. One file has most of them,
# so the workers share it.
test-oldest: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/oldest transformers==5.18.0
	PYTHONPATH=$(VENV)/oldest OMP_NUM_THREADS=1 $(VENV)/bin/pytest $(PYTEST_OPTIONS) -m "not slow" \
		--dist worksteal $(addprefix tests/models/test_,bases.py clip_input.py parity.py decoding.py)

test-all: test docs test-slow test-oldest test-pinned

$(PINNED_VENV)/.installed: EXTRAS := test,xtuner

# mmengine and mmcv ask for opencv-python by name, which needs libGL; the headless build does not.
%/.installed: setup.py
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --upgrade pip
	$*/bin/python -m pip install --editable ".[$(EXTRAS)]"
	$*/bin/python -m pip uninstall --yes opencv-python opencv-python-headless
	$*/bin/python -m pip install --no-deps opencv-python-headless
	touch $@
