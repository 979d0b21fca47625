PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# One build folder serves the editable install, the C++ tests and the wheel.
BUILD_FLAGS := --no-build-isolation --no-deps -Cbuild-dir=build -Ccmake.define.OPSMITH_TESTS=ON

.PHONY: run test lint format build wheel deps

run: build
	opsmith report matmul

test: build
	ctest --test-dir build --output-on-failure
	pytest

lint: build
	scripts/lint.sh

format: deps
	scripts/lint.sh --fix

build: deps
	pip install --quiet $(BUILD_FLAGS) --editable .

wheel: deps
	pip wheel --quiet $(BUILD_FLAGS) --wheel-dir dist .

deps: .venv/requirements.txt

.venv/requirements.txt: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" scripts/requirements.py > $@.new
	cmp -s $@.new $@ || "$(BIN)/python" -m pip install --quiet --requirement $@.new
	mv $@.new $@
