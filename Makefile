# `make demo` and `make test` need only Python 3.11 or later, make and a C++ compiler.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# CUDA jax, and a compiler if there is none. Empty on a machine without an NVIDIA driver.
GPU_REQUIREMENTS := $(shell $(PYTHON) tools/cuda_toolchain.py requirements)
NVRTC_EXTRA := $(if $(filter Linux,$(shell uname)),$(shell $(PYTHON) tools/cuda_toolchain.py extra),test)
export JAXKERN_CUDA ?= $(if $(GPU_REQUIREMENTS),AUTO,OFF)

BUILD_INPUTS := CMakeLists.txt pyproject.toml $(wildcard tools/*.py) $(shell find ffi)
NATIVE_SOURCES := $(shell find ffi jaxkern examples tests -name '*.cc' -o -name '*.cu*' -o -name '*.h')
BUILT := $(VENV)/.built-$(JAXKERN_CUDA)
TENSOR_CORE_OPS := dot_product_attention gated_delta_rule linear linear_attention linear_cross_entropy \
	linear_kl_divergence linear_log_probs moe nearest_centroid ragged_dot
# Each worker has its own JAX, which takes about a gigabyte.
TEST_WORKERS ?= auto --maxprocesses 8

.PHONY: demo test test-all test-mma-sync test-two-processes bench build lint format install-check cpu-sanitize sanitize leak-check clean

demo: build
	$(BIN)/python examples/accelerate_model.py
	$(BIN)/python examples/train_lm.py $(ARGS)

test: build
	$(BIN)/python -m pytest -q -n $(TEST_WORKERS) -m "not huge" $(ARGS)

test-all: build
	$(BIN)/python -m pytest -q -n $(TEST_WORKERS) --all-cases -m "not huge" $(ARGS)
	$(if $(GPU_REQUIREMENTS),XLA_PYTHON_CLIENT_PREALLOCATE=true $(BIN)/python -m pytest -q --all-cases -m huge)

# On a Hopper card, this runs the code that every other card gets.
test-mma-sync: export JAXKERN_MMA_SYNC = 1
test-mma-sync: build
	$(BIN)/python -m pytest -q -n $(TEST_WORKERS) -m "not huge" $(ARGS) \
		$(addprefix tests/ops/,attention cluster experts loss/test_logit_gemm.py quantized scan/test_linear_attention.py)
	$(BIN)/python tools/sanitize.py $(TENSOR_CORE_OPS)

# Real collectives. On a GPU, the two processes share one card and use NCCL.
test-two-processes: build
	$(BIN)/python -m pytest -q --all-cases $(ARGS) \
		tests/primitive/test_two_processes.py tests/examples/test_distributed.py

bench: build
	$(BIN)/python -m jaxkern bench $(ARGS)

build: $(BUILT)

# jax has the bounds of the `examples` extra, since a build needs its own jaxlib or a later one.
$(VENV)/.ready:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "jax>=0.10.2,<0.12.2" "scikit-build-core>=0.11" "nanobind>=2.9" cmake ninja \
		$(foreach requirement,$(GPU_REQUIREMENTS),"$(requirement)")
	touch $@

# Without isolation the headers stay where they are, so a rebuild compiles only what changed.
$(BUILT): $(VENV)/.ready $(BUILD_INPUTS)
	$(BIN)/pip install -q --no-build-isolation -Cbuild-dir=build/dev -e ".[test,$(NVRTC_EXTRA)]"
	rm -f $(VENV)/.built-* && touch $@

$(VENV)/.linters: $(VENV)/.ready
	$(BIN)/pip install -q "ruff==0.17.8" "mypy==2.5.0" "clang-format==23.1.5"
	touch $@

lint: build $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/.linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# Builds a wheel for every architecture from the sdist, and tests it on the oldest and newest jax,
# and on other libraries' models.
install-check: $(VENV)/.ready
	$(BIN)/python tools/check_install.py $(ARGS)

# The extension in .venv is the instrumented one until the next `make build`.
cpu-sanitize: build
	rm -f $(VENV)/.built-*
	JAXKERN_CUDA=OFF $(BIN)/pip install -q --no-build-isolation --no-deps -Cbuild-dir=build/sanitized \
		-Ccmake.define.JAXKERN_SANITIZE=ON -e .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 JAX_PLATFORMS=cpu $(BIN)/python -m pytest -q -n $(TEST_WORKERS) \
		-k "off_the_tile or every_route or ties_share or test_raw_calls or test_top_k \
		or failure_is_an_error or default_stream or plain_cpp or own_symbols"

leak-check: build
	$(BIN)/python tools/many_kernels.py

sanitize: build
	$(BIN)/python tools/sanitize.py

clean:
	rm -rf build $(VENV)
