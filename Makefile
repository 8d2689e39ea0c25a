MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
PYTHON ?= python3
# cu13, cu12 or cpu. The default follows the newest CUDA that the NVIDIA driver supports.
ifndef TARGET
TARGET := $(shell bash scripts/install.sh default)
endif

BIN := .venv/bin
INSTALLED := .venv/installed-$(TARGET)

.PHONY: install tools eval-tools clients run test test-slow test-gpu lint generate

install: $(INSTALLED)

tools: .tools/installed .tools/data/installed

eval-tools: .tools/eval/installed

clients: .tools/clients/installed

run: install
	exec $(BIN)/moesaic serve $(MODEL) $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-slow: install eval-tools clients
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: install
	$(BIN)/pip install --quiet 'fla-core==0.6.*'
	PATH="$(CURDIR)/$(BIN):$$PATH" bash scripts/gpu_checks.sh $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.generate_protos --check
	$(BIN)/python -m scripts.generate_dashboards --check
	$(BIN)/python -m scripts.generate_values_schema --check

generate: install
	$(BIN)/python -m scripts.generate_protos
	$(BIN)/python -m scripts.generate_dashboards
	$(BIN)/python -m scripts.generate_values_schema

$(INSTALLED): pyproject.toml scripts/install.sh
	PYTHON=$(PYTHON) bash scripts/install.sh $(TARGET)
	touch $@

.tools/installed: scripts/install_tools.sh
	bash scripts/install_tools.sh
	touch $@

.tools/data/installed: scripts/install_test_data.sh | $(INSTALLED) .tools/installed
	bash scripts/install_test_data.sh
	touch $@

.tools/clients/installed: scripts/install_clients.sh
	bash scripts/install_clients.sh
	touch $@

# They pin other versions of our dependencies, so they get an environment of their own.
.tools/eval/installed:
	$(PYTHON) -m venv .tools/eval
	.tools/eval/bin/pip install --quiet torch==2.13.0 accelerate guidellm 'lm-eval[api]'
	touch $@
