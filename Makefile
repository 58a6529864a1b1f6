PYTHON ?= python3
BIN := .venv/bin
AT_HAND := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
BENCHMARKS := $(basename $(notdir $(wildcard benchmarks/[a-z]*.py)))

.PHONY: install quickstart lint docs test test-slow test-real test-gpu bench

install: .venv/.installed
	@scripts/system-packages bwrap:bubblewrap

.venv/.installed: pyproject.toml scripts/install
	PYTHON=$(PYTHON) scripts/install
	@touch $@

quickstart: install
	$(BIN)/longrein train examples/quickstart.toml

lint: install docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The manual, into site/. A broken link or anchor fails it.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict

# A file's tests stay together, as they share trained runs. With more threads, each worker's would spin on the other's core.
# The package is compiled first, or under PYTHONDONTWRITEBYTECODE each of hundreds of processes would do it again.
PYTEST_PARALLEL := $(BIN)/python -m compileall -q longrein && OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile --durations 20

test: lint
	$(PYTEST_PARALLEL)

test-slow: install
	$(PYTEST_PARALLEL) -m slow

test-real: install
	@scripts/system-packages dockerd:docker.io mmdebstrap:mmdebstrap ip:iproute2 chromium:chromium prometheus:prometheus
	$(BIN)/pytest --timeout 3600 -m '$(if $(AREA),real(area="$(AREA)"),real)'

# Installs nothing, as GPU machines often have no network. Without .venv it uses the Python that is there.
test-gpu:
	HF_HUB_OFFLINE=1 $(AT_HAND) -m pytest -m gpu
	@set -e; if nvidia-smi >/dev/null 2>&1; then \
		for name in training throughput weights; do HF_HUB_OFFLINE=1 $(AT_HAND) -m benchmarks.$$name; done; fi

# Runs every benchmark, or the one in NAME, and then fails if any of them missed a target.
bench: install
	@failed=; for name in $(or $(NAME),$(BENCHMARKS)); do \
		$(BIN)/python -m benchmarks.$$name --check || failed="$$failed $$name"; done; \
	[ -z "$$failed" ] || { echo "These benchmarks failed or missed a target:$$failed" >&2; exit 1; }
