PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint requirements/constraints.txt
NATIVE := CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo lint test test-all protos clean

demo: $(VENV)/.package
	$(BIN)/fedserve demo --out out/demo

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 -m "not heavy"

test-all: lint $(VENV)/.heavy
	$(BIN)/pytest -n 2 --dist loadgroup --no-skips

# Stubs refuse a runtime older than their generator, so it is as old as our lower bounds.
protos: $(VENV)/.package
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/pip install --quiet grpcio-tools==1.66.2
	build/protoc/bin/python -m grpc_tools.protoc -Ifedserve/wire=protos/fedserve/v1 \
		--python_out=. --pyi_out=. --grpc_python_out=. protos/fedserve/v1/*.proto
	$(BIN)/python -c 'from fedserve.server.monitor.status import schema_json; print(schema_json())' \
		> protos/fedserve/v1/status.schema.json

clean:
	rm -rf $(VENV) build out

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml requirements/constraints.txt $(NATIVE) | $(BIN)/pip
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: requirements/dev.txt $(VENV)/.package
	$(PIP) --requirement $<
	$(PIP) --no-deps dp-accounting==0.7.0  # its pins exclude pydantic; dev.txt has what it imports
	touch $@

$(VENV)/.heavy: requirements/heavy.txt scripts/install_test_programs.sh $(VENV)/.dev
	scripts/install_test_programs.sh
	$(PIP) --requirement $<
	$(PIP) --no-deps byzfl==0.0.11 byzpy==0.1.4  # their aggregators need no more than we have
	touch $@
