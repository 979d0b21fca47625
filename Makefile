PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# One build folder serves the editable install, the C++ tests and the wheel.
BUILD_FLAGS := --no-build-isolation --no-deps -Cbuild-dir=build -Ccmake.define.OPSMITH_TESTS=ON

.PHONY: run test sanitize lint format build wheel sdist deps

run: build
	opsmith report matmul

test: build
	ctest --test-dir build --output-on-failure
	OMP_NUM_THREADS=1 pytest -q -n auto --maxprocesses 8 --dist loadfile -m "not timing"
	pytest -q -m timing

# ccache tells g++ from c++, so the compiler is named as pip's build names it. The test of scaling is about speed,
# and would take minutes here. The CUDA driver maps memory in ASan's shadow gap.
sanitize: OPSMITH_FUZZ_RUNS ?= 2000
sanitize: deps
	cmake -S . -B build-sanitize -G Ninja -DOPSMITH_SANITIZE=ON -DCMAKE_CXX_COMPILER=$(CXX) --log-level=WARNING
	cmake --build build-sanitize -- --quiet
	ASAN_OPTIONS=protect_shadow_gap=0:detect_stack_use_after_return=1 UBSAN_OPTIONS=print_stacktrace=1 \
	  OPSMITH_FUZZ_RUNS=$(OPSMITH_FUZZ_RUNS) build-sanitize/tests/cpp/opsmith_tests --gtest_brief=1 --gtest_filter=-SassScaling.*

lint: build
	scripts/lint.sh

format: deps
	scripts/lint.sh --fix

build: deps
	pip install --quiet $(BUILD_FLAGS) --editable .
	cp build/bindings/_core.pyi python/opsmith/

wheel: deps
	pip wheel --quiet $(BUILD_FLAGS) --wheel-dir dist .

sdist: deps
	python -c "from scikit_build_core.build import build_sdist; build_sdist('dist')"

deps: .venv/requirements.txt

.venv/requirements.txt: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" scripts/requirements.py > $@.new
	cmp -s $@.new $@ || "$(BIN)/python" -m pip install --quiet --requirement $@.new
	mv $@.new $@
