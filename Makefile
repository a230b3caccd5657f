BIN := .venv/bin
NATIVE := CMakeLists.txt setup.py $(shell find csrc -type f)
PIP_INSTALL := . $(BIN)/activate && pip install

# The Python of .python-version, or else a newer one. The search runs outside this directory, where
# that file would make pyenv's shims fail if its version is not installed.
MIN_VERSION := $(shell cat .python-version)
PRINT_EXECUTABLE := import sys; \
	assert sys.version_info >= tuple(map(int, "$(MIN_VERSION)".split("."))); print(sys.executable)
PYTHON ?= $(or $(shell cd / && for version in $(MIN_VERSION) 3.15 3; do \
		python$$version -c '$(PRINT_EXECUTABLE)' 2>/dev/null && break; \
		PYENV_VERSION=$$version python$$version -c '$(PRINT_EXECUTABLE)' 2>/dev/null && break; \
	done),$(error daod needs Python $(MIN_VERSION) or newer. Put it on PATH, or set PYTHON=/path/to/python))

.PHONY: install demo test lint lint-python lint-native

install: .venv/.built

demo: install
	$(BIN)/daod demo

# One single-threaded worker per core. A file stays on one worker, so its fixtures are made once.
test: .venv/.extra-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -p no:benchmark --numprocesses logical --maxprocesses 8 \
		--dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

lint: lint-python lint-native

lint-python: .venv/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

lint-native: .venv/.extra-dev
	. $(BIN)/activate && bash .ci/native

$(BIN)/pip:
	"$(PYTHON)" -m venv .venv

# The build tools go in first, so that pip does not fetch a second torch to build against.
.venv/.tools: | $(BIN)/pip
	$(PIP_INSTALL) "torch>=2.11" torchvision "setuptools>=77" pybind11 cmake ninja
	touch $@

.venv/.built: .venv/.tools pyproject.toml $(NATIVE)
	$(PIP_INSTALL) --no-build-isolation -e .
	touch $@

.venv/.extra-test .venv/.extra-dev: .venv/.extra-%: pyproject.toml | .venv/.built
	$(PIP_INSTALL) --no-build-isolation -e ".[$*]"
	touch $@ .venv/.extra-test
