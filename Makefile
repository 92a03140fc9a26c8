PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# An editable install keeps its compiled kernels, so it is redone when any of these changes.
BUILT_FROM := pyproject.toml $(shell find kernels/csrc -type f)

.PHONY: demo test installed ranges clang arm dist lint bench sanitize dev bytecode

demo: $(VENV)/installed
	$(BIN)/opwire demo

# Idle threads of OpenMP and OpenBLAS must sleep: spinning takes a core from the other worker.
test: bytecode
	OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -q -n 2 --dist worksteal

# The built packages in new environments, with the newest dependencies that they allow.
installed: dist
	$(BIN)/python -m tests.long.installed build/dist

# And with the oldest.
ranges: installed
	$(BIN)/python -m tests.long.installed build/dist --resolution lowest-direct

# The C kernels as clang builds them, and on an emulated Arm CPU. WHOLE=1 runs more than a sample.
clang arm: dev
	$(BIN)/python -m tests.long.builds $@ $(if $(WHOLE),--whole)

# Each wheel is built from its source archive, so this tests both.
dist: dev
	rm -rf build/dist
	$(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/dist client
	$(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/dist .

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bytecode
	$(BIN)/python -m benchmarks $(ROWS)
ifndef ROWS
	$(BIN)/python -m benchmarks.waits
	$(BIN)/python -m benchmarks.delay
	$(BIN)/python -m benchmarks.startup
endif

# The kernels' tests, on a copy of the package whose C is built with GCC's ASan and UBSan.
SANITIZED := build/sanitized
sanitize: dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(SANITIZED) . \
		--config-settings cmake.build-type=Debug --config-settings install.strip=false \
		--config-settings 'cmake.define.CMAKE_C_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m tests.kernels.sanitized $(SANITIZED)

dev: $(VENV)/installed-dev

# Wherever PYTHONDONTWRITEBYTECODE is set, each new process would compile the source again.
bytecode: dev
	$(BIN)/python -m compileall -q client kernels service

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/installed
