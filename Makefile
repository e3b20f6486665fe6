PYTHON ?= python3
BIN := .venv/bin
EXAMPLES := draftsmith/examples

# Without an NVIDIA driver, take the release that the tests run on rather than the newest.
TORCH := $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
MOONCAKE ?= $(if $(shell command -v nvidia-smi),mooncake,mooncake-cpu)

.PHONY: quickstart test test-engines test-gpu lint benchmarks

$(BIN)/draftsmith: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev,$(MOONCAKE)]'
	touch $@

quickstart: $(BIN)/draftsmith
	$(BIN)/draftsmith train $(EXAMPLES)/quickstart.yaml data.train=$(EXAMPLES)/prompts.jsonl
	$(BIN)/draftsmith eval $(EXAMPLES)/quickstart.yaml --prompts $(EXAMPLES)/test-prompts.jsonl \
		--max-new-tokens 64 --dtype float32

test: $(BIN)/draftsmith
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-engines: $(BIN)/draftsmith
	bash tests/engines/build-envs.sh
	$(BIN)/pytest -m engines

test-gpu: $(BIN)/draftsmith
	$(BIN)/pytest -m gpu

benchmarks: $(BIN)/draftsmith
	$(if $(wildcard .venv-peers),.venv-peers/bin,$(BIN))/python -m benchmarks

lint: $(BIN)/draftsmith
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
