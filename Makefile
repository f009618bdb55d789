# Each target makes the environment that it needs. docs/development.md describes them.

VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& { echo $$python; break; }; done)

# cu12, cu13, or empty without a GPU. CUDA 13 needs driver 580, and dropped GPUs before Turing.
ifeq ($(origin CUDA), undefined)
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { extra = (extra == "cu12" || $$1 + 0 < 580 || $$2 + 0 < 7.5) ? "cu12" : "cu13" } \
	END { print extra }')
endif

JOBS ?= $(shell nproc)

COMMA := ,
IS_ROOT := $(filter 0,$(shell id -u))
NATIVE_SOURCES := $(shell find cudaviz/capture/native -type f \( -name "*.cpp" -o -name "*.h" \))
# What an install compiles or bundles. Python files are used from the checkout.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE_SOURCES) \
	$(shell find labextension \( -name node_modules -o -name dist -o -name build -o -name tests \
	-o -name __pycache__ \) -prune -o -type f -print)
# An editable install remembers where each module was, so a move also calls for a new one.
FILE_NAMES := $(sort $(BUILD_INPUTS) $(shell find cudaviz -name "*.py"))
FOR_LAB := $(VENV)/.installed-lab-$(or $(CUDA),no-gpu)
FOR_TESTS := $(VENV)/.installed-test-$(or $(CUDA),no-gpu)
# Later releases send commands that Firefox ESR 153 does not know.
FIREFOX_PLAYWRIGHT := 1.62.0
FOR_FIREFOX := $(VENV)/playwright-$(FIREFOX_PLAYWRIGHT)

PYTEST := $(BIN)/pytest --numprocesses=$(JOBS) --maxprocesses=8 --dist=loadgroup --no-loadscope-reorder
SIDE_BY_SIDE := --no-print-directory --jobs --output-sync
APT_INSTALL := [ -n "$(IS_ROOT)" ] && apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy
HAS_CHROMIUM := { command -v chromium-headless-shell || command -v chromium \
	|| command -v chromium-browser; } >/dev/null
FIND_FIREFOX := command -v firefox-esr || command -v firefox
# With ccache, the builds for one Python share their objects. pip builds each in a folder with a
# new name, so the key is the preprocessed source without its file names (-P).
SHARED_OBJECTS := CMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache) \
	CXXFLAGS="$$CXXFLAGS -Xpreprocessor -P" CCACHE_DIR=$(abspath $(VENV))/ccache CCACHE_NODIRECT=1

export PATH := $(BIN):$(PATH)
# The tests start Python hundreds of times, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

# Only the steps that a recipe below names together run side by side.
ifeq ($(MAKELEVEL), 0)
.NOTPARALLEL:
endif
.PHONY: help lab test test-quick lint lint-style lint-types lint-viewer format test-gpu test-package \
	test-firefox benchmark benchmark-gpu dist browser chromium firefox ccache gpu clean always

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

lab: $(FOR_LAB) ## Open the tour in JupyterLab
	$(BIN)/jupyter lab $(if $(IS_ROOT),--allow-root) $(LAB_FLAGS) notebooks/tour.ipynb

# Hiding the GPU makes these tests the same on every machine.
test: ccache ## Run the linters, and every test that needs no GPU
	$(MAKE) $(SIDE_BY_SIDE) browser lint-style lint-types lint-viewer
	CUDA_VISIBLE_DEVICES= $(PYTEST) $(PYTEST_FLAGS)

test-quick: $(FOR_TESTS) ## Run the tests that are not marked slow
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "not slow" $(PYTEST_FLAGS)

lint: $(FOR_TESTS) ## Run ruff, mypy, import-linter, clang-format and the TypeScript checks
	$(MAKE) $(SIDE_BY_SIDE) lint-style lint-types lint-viewer

lint-style: $(FOR_TESTS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

lint-types: $(FOR_TESTS)
	$(BIN)/mypy

lint-viewer: $(FOR_TESTS)
	$(BIN)/python labextension/build.py check

format: $(FOR_TESTS) ## Rewrite the sources as the linters want them
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)
	$(BIN)/python labextension/build.py format

test-gpu: gpu $(FOR_TESTS) ## Run the tests that need a GPU. Fails without one
	$(BIN)/pytest tests/gpu $(PYTEST_FLAGS)

test-package: ccache $(FOR_TESTS) ## Install the wheel, the sdist and the last commit, and try each
	$(SHARED_OBJECTS) $(PYTEST) tests/packaging $(PYTEST_FLAGS)

# Playwright can neither switch the theme of Mozilla's Firefox nor double-click in it.
test-firefox: firefox $(FOR_FIREFOX) ## Run the report's tests in Firefox
	TEST_FIREFOX=$$($(FIND_FIREFOX)) PYTHONPATH=$(abspath $(FOR_FIREFOX)) $(PYTEST) \
		tests/browser -m report -k "not theme and not double_click" $(PYTEST_FLAGS)

benchmark: browser ## Run the benchmarks that need no GPU
	for name in importing merging diffing children findings sampling holders bounded viewer live_latency notebook; do \
		$(BIN)/python benchmarks/$$name.py || exit; done

benchmark-gpu: gpu $(FOR_TESTS) ## Run the benchmarks that need a GPU
	for name in overhead torch_overhead operands workloads graphs gains assertions checks nans kernels; do \
		$(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/sampling.py --gpu

dist: $(FOR_TESTS) ## Build the sdist, and a wheel from it, in dist/
	$(BIN)/python -m build

clean: ## Remove the environment and all that was built
	rm -rf $(VENV) build dist cudaviz/views/static $(addprefix labextension/,build dist node_modules)

# Without it the tests are the same, but slower.
ccache:
	@command -v ccache >/dev/null || { $(APT_INSTALL) ccache; } || true

# Ubuntu's chromium package only points to a snap.
chromium:
	@$(HAS_CHROMIUM) || { ! grep -qs ^ID=ubuntu /etc/os-release && $(APT_INSTALL) chromium \
	&& apt-get install -qy chromium-headless-shell; } || true

browser: chromium $(FOR_TESTS)
	@$(HAS_CHROMIUM) \
	|| $(BIN)/playwright install $(if $(IS_ROOT),--with-deps) chromium \
	|| { echo "The tests need a browser. Install Chromium, so that chromium is on PATH." >&2; false; }

firefox:
	@{ $(FIND_FIREFOX); } >/dev/null || { $(APT_INSTALL) firefox-esr; } \
	|| { echo "Install Firefox, so that firefox or firefox-esr is on PATH." >&2; false; }

gpu:
	@[ -n "$(CUDA)" ] || { echo "This needs an NVIDIA GPU, and nvidia-smi lists none." >&2; false; }

$(VENV)/pyvenv.cfg:
	@[ -n "$(PYTHON)" ] || { echo "cudaviz needs Python 3.11 or later. Name one: make PYTHON=..." >&2; false; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; false; }

$(VENV)/.file-names: always | $(VENV)/pyvenv.cfg
	@echo $(FILE_NAMES) | cmp -s - $@ || echo $(FILE_NAMES) > $@

$(FOR_LAB): $(BUILD_INPUTS) $(VENV)/.file-names
	$(SHARED_OBJECTS) $(BIN)/python -m pip install --editable '.[lab$(addprefix $(COMMA),$(CUDA))]'
	@touch $@

$(FOR_FIREFOX): | $(FOR_TESTS)
	$(BIN)/python -m pip install --quiet --target $@ playwright==$(FIREFOX_PLAYWRIGHT)

# uv fetches the dependencies several times faster. Whatever it cannot get is left to pip.
$(FOR_TESTS): $(BUILD_INPUTS) $(VENV)/.file-names
	-$(BIN)/python -m pip install --quiet uv && $(BIN)/uv pip install --quiet --python $(BIN)/python \
		--requirements pyproject.toml --extra test --extra $(or $(CUDA),test-no-gpu)
	$(SHARED_OBJECTS) $(BIN)/python -m pip install --editable '.[test,$(or $(CUDA),test-no-gpu)]'
	@touch $@ $(FOR_LAB)
