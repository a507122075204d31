PYTHON ?= python3
PROMPT ?= Explain in three sentences why the sky is blue.

BIN := .venv/bin
# A confined process cannot write its bytecode.
COMPILE := $(BIN)/python -m compileall -q abi engine daemon clients
C_FILES := $(shell find abi engine benchmarks examples tests -name '*.[ch]')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(filter-out examples/% tests/%,$(C_FILES))
WASM = $(patsubst $(1)/%.c,build/controllers/%.wasm,$(wildcard $(1)/*.c))
GPU_BACKEND ?= VULKAN
LAVAPIPE ?= $(firstword $(wildcard /usr/share/vulkan/icd.d/lvp_icd*.json))
GPU_TESTS := -m pytest -q --gpu-layers=-1 --timeout=900
vpath %.c examples/controllers tests/guests

.PHONY: run test test-all lint format controllers test-long test-compat test-controllers test-gguf test-vulkan test-gpu test-browser test-ray test-neon test-avx512 test-install test-systemd simulate soak measure clean

# The prompt travels in the environment, unexpanded, so neither make nor the shell reads it as code.
unexport PROMPT
run: export LANEWAY_RUN_PROMPT := $(value PROMPT)
run: .venv/installed
	@$(BIN)/laneway run -- "$$LANEWAY_RUN_PROMPT"

test: lint
	$(BIN)/pytest -q -n 2

# These take long, or need extras or system packages; docs/development.md lists them.
test-all: test test-long test-compat test-controllers test-gguf test-browser test-ray test-install test-systemd test-avx512 test-neon

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: .venv/installed-dev
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

test-long: .venv/installed-dev
	$(BIN)/pytest -q -n 2 -m long

test-compat: .venv/installed-dev
	$(BIN)/pytest -q -m compat

test-controllers: .venv/installed-dev controllers $(call WASM,tests/guests)
	$(BIN)/pytest -q -n 2 -m 'controllers and not gguf'

test-gguf: .venv/installed-gguf build/controllers/script.wasm
	$(BIN)/pytest -q -m gguf

# llama.cpp takes a software device only if it is named.
test-vulkan: build/gpu/VULKAN/installed
	$(if $(LAVAPIPE),,$(error Install mesa-vulkan-drivers, or set LAVAPIPE to its lvp_icd file))
	VK_ICD_FILENAMES=$(LAVAPIPE) GGML_VK_VISIBLE_DEVICES=0 \
		$(<D)/bin/python $(GPU_TESTS) -m 'gpu or vulkan'

test-gpu: build/gpu/$(GPU_BACKEND)/installed
	$(<D)/bin/python $(GPU_TESTS) -m 'gpu$(if $(filter VULKAN,$(GPU_BACKEND)), or vulkan)'
	$(if $(and $(LLAMA_SERVER),$(GGUF)),,$(error The race needs LLAMA_SERVER=PATH and GGUF=PATH))
	$(<D)/bin/python -m tests.measure.gpu_race '$(LLAMA_SERVER)' '$(GGUF)' --out build/gpu/race

test-browser: .venv/installed-dev
	$(BIN)/pytest -q -m browser

test-ray: .venv/installed-ray
	$(BIN)/pytest -q -m ray

test-install: .venv/installed-dev
	$(BIN)/pytest -q -m install

test-systemd: .venv/installed-dev
	$(BIN)/pytest -q -m systemd

test-avx512: .venv/installed-dev
	tests/emulated/avx512.sh

test-neon: .venv/installed-dev
	tests/emulated/neon.sh

simulate: .venv/installed-dev
	$(BIN)/pytest -q tests/daemon/test_simulation.py --simulations $(or $(SEEDS),5000)

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak

measure: .venv/installed-gguf .venv/installed-ray build/controllers/everything.wasm
	$(BIN)/python -m tests.measure

# The examples need Debian's clang, lld, wasi-libc and libclang-rt-dev-wasm32.
controllers: $(call WASM,examples/controllers)

build/controllers/%.wasm: %.c examples/controllers/laneway_controller.h
	@mkdir -p $(@D)
	clang --target=wasm32-wasi -mexec-model=reactor -O2 -Wall -Wextra -Werror -Wl,--strip-debug \
		-I examples/controllers $< -o $@

clean:
	rm -rf .venv build

$(BIN)/python:
	@echo "Creating .venv" >&2
	@$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Building Laneway into .venv" >&2
	@$(BIN)/pip install -q -e . >&2
	@$(COMPILE)
	@touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]' -Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON
	@$(COMPILE)
	@touch $@ .venv/installed

# This compiles llama.cpp, which takes minutes.
.venv/installed-gguf: pyproject.toml | .venv/installed-dev
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/pip install -q -e '.[gguf]'
	@touch $@

.venv/installed-ray: pyproject.toml | .venv/installed-dev
	$(BIN)/pip install -q -e '.[ray]'
	@touch $@

# Each of llama.cpp's GPU back ends has an environment of its own. pip's cache ignores CMAKE_ARGS,
# so it would mix these builds up with the one in .venv.
build/gpu/%/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e '.[dev]'
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_$*=ON $$CMAKE_ARGS" \
		$(@D)/bin/pip install -q --no-cache-dir -e '.[gguf]'
	@touch $@
