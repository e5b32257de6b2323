PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TESTS := $(BIN)/python -m pytest -q -n auto
QUICK := --ignore tests/heavy -m "not slow"

# What exercises the C extension, or the fallback in its place.
TRANSPORT_TESTS := $(wildcard tests/backends/test_http*.py) tests/backends/test_target.py \
	tests/backends/test_long_requests.py tests/backends/test_gcs_reads.py \
	tests/front/test_large_faults.py tests/front/test_processes.py tests/front/test_batches.py
EXTENSION := warmfs/_util/_native.abi3.so
AZURITE := $(VENV)/azurite/node_modules/.bin/azurite-blob
STRICT := -Wall -Wextra -Werror
SANITIZE := -g -O1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all

# Hundreds of tests start a Python, and without cached bytecode each would compile warmfs again.
unexport PYTHONDONTWRITEBYTECODE

# The Python that `make test-newest` runs on. .ci/run reads its version from this line.
NEWEST ?= python3.15

.PHONY: demo test test-all test-fallback test-sanitized test-newest test-lowest \
	lint docs dist bench soak

demo: $(VENV)/.has-checkpoint
	$(BIN)/warmfs demo

test: $(EXTENSION)
	$(TESTS) $(QUICK)

test-fallback: $(VENV)/.has-dev
	WARMFS_PURE_PYTHON=1 $(TESTS) $(TRANSPORT_TESTS) \
		"tests/signals/test_sweeps.py::test_sweep[interrupt-gs-private]" \
		tests/soak/test_slice.py::test_a_slice_passes_and_is_not_idle

# In a copy, since only a process that has loaded the sanitizer first can import this build. Python
# does not free everything at exit, so leaks are not looked for; nor can memory use be measured.
# The sanitizer does not expect a fork among threads. It reports a write to memory that replaces a
# vanished thread's stack, so glibc is told to keep those stacks. And a child hangs if another thread
# was inside the sanitizer's malloc, so the tests that fork many times are left out.
test-sanitized: $(VENV)/.has-dev
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -R warmfs tests hatch_build.py pyproject.toml build/sanitized
	CFLAGS="$(STRICT) $(SANITIZE)" $(BIN)/python build/sanitized/hatch_build.py
	cd build/sanitized && PYTHONPATH=$$PWD PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) \
		GLIBC_TUNABLES=glibc.pthread.stack_cache_size=4294967296 \
		$(abspath $(BIN))/python -m pytest -q -n auto $(TRANSPORT_TESTS) \
		-k "not pycurl and not budget and not test_forks_"

# Every test: also the slow ones, and tests/heavy, which needs torch, pandas, Dask and the like.
test-all: $(VENV)/.has-consumers $(AZURITE) $(EXTENSION)
	PATH="$(abspath $(dir $(AZURITE))):$$PATH" $(TESTS)

# The quick tests on the wheel, in a new environment. They come from the source archive, whose own
# copy of the package is removed. test-lowest holds each of warmfs's requirements to its lower
# bound, and takes the oldest test tools that go with them.
test-newest: ITS_PYTHON = $(NEWEST)
test-lowest: ITS_PYTHON = $(abspath $(BIN))/python
test-lowest: RESOLUTION = --resolution lowest-direct --constraints lowest.txt
test-newest test-lowest: dist
	rm -rf build/$@ && mkdir -p build/$@
	tar -xzf dist/*.tar.gz -C build/$@ --strip-components 1 && rm -r build/$@/warmfs
	sed -n '/^dependencies/,/^suite/p' pyproject.toml | grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' \
		| sed 's/>=/==/' >build/$@/lowest.txt
	cd build/$@ && export VIRTUAL_ENV=.venv && UV=$(abspath $(BIN))/uv \
		&& $$UV venv -q --python $(ITS_PYTHON) \
		&& $$UV pip install -q $(RESOLUTION) --requirements pyproject.toml --extra suite \
		&& $$UV pip install -q --no-deps ../../dist/*.whl \
		&& .venv/bin/warmfs --version | grep -w native \
		&& .venv/bin/python -m pytest -q -n auto $(QUICK)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build

# The source archive, and from it the wheel.
dist: $(VENV)/.has-dev
	rm -rf dist
	$(BIN)/python -m build --quiet

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.has-dev
	$(BIN)/python -m tests.soak $(ARGS)

# Installing builds it too, but carries on if that fails, and does not notice a change to the C.
$(EXTENSION): $(wildcard warmfs/_util/csrc/*) hatch_build.py $(VENV)/.has-dev
	CFLAGS="$(STRICT)" $(BIN)/python hatch_build.py

# Microsoft's emulator of Azure Storage. It needs Node.js 20, and the tests start it.
$(AZURITE): | $(BIN)/python
	npm install --prefix $(VENV)/azurite --no-save --no-package-lock --no-audit --no-fund \
		--ignore-scripts --loglevel error azurite@3.35.0

# The pip that comes with Python 3.11 cannot find the boto3 that s3fs allows.
$(BIN)/python:
	$(PYTHON) -m venv --upgrade-deps $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_ARGS) -e '.[$*]'
	@touch $@
