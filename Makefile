PYTHON ?= python3
PROMPT ?= Explain in three sentences why the sky is blue.

BIN := .venv/bin
# A confined process cannot write its bytecode.
COMPILE := $(BIN)/python -m compileall -q abi engine daemon clients
C_FILES := $(shell find abi engine benchmarks examples tests -name '*.[ch]')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(filter-out examples/% tests/%,$(C_FILES))
WASM = $(patsubst $(1)/%.c,build/controllers/%.wasm,$(wildcard $(1)/*.c))
vpath %.c examples/controllers tests/guests

.PHONY: run test test-all lint format controllers test-long test-compat test-controllers test-gguf test-browser test-ray test-neon test-avx512 test-install test-systemd simulate soak measure clean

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
