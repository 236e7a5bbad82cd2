# Each target sets up what it needs in $(VENV), with nothing but Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
DATA ?= data
BIN := $(VENV)/bin

.PHONY: demo test lint docs test-slow test-hub test-peers test-install test-nvrtc wheel gpu-check bench bench-pretrained bench-budgets bench-pipelines bench-onnx bench-onnx-resampling bench-clicks bench-all-reduce

demo: $(VENV)/has-demo
	$(BIN)/oarlock demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/python docs/hook_reference.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -m slow --numprocesses auto

test-hub: $(VENV)/has-hubtest
	$(BIN)/python -m pytest -m hub --numprocesses auto

test-peers: $(VENV)/has-test $(VENV)/has-peers
	$(BIN)/python -m pytest -m peers

test-install: $(VENV)/has-test
	$(BIN)/python -m pytest -m install

test-nvrtc: $(VENV)/has-nvrtc
	$(BIN)/python -m pytest -m nvrtc --numprocesses auto

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

# This alone sets nothing up: $(PYTHON) must have CuPy, pytest, safetensors, torch and oarlock's dependencies.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(if $(WHEEL),--wheel $(WHEEL))

# By default this rewrites the docs' figures. To only print some: make bench BENCH="--only training --rounds 9"
BENCH ?= --page docs/speed.md --chart docs/speed.svg
bench: $(VENV)/has-peers $(VENV)/has-pretrained
	$(BIN)/python benchmarks/run.py --results build/bench.json $(BENCH)

bench-pretrained: $(VENV)/has-pretrained
	$(BIN)/python benchmarks/pretrained.py distilbert --data $(DATA)
	$(BIN)/python benchmarks/pretrained.py distilgpt2 --data $(DATA)
	$(BIN)/python benchmarks/pretrained.py resnet18
	for model in distilbert minilm resnet50 vit smollm2; do \
		$(BIN)/python benchmarks/accuracy.py $$model --data $(DATA) || exit; \
	done

bench-budgets: $(VENV)/has-pretrained
	for case in distilbert distilbert-wide minilm minilm-spearman resnet50 squad smollm2 distilgpt2; do \
		$(BIN)/python benchmarks/budgets.py $$case --data $(DATA) || exit; \
	done

# Optimum, which sentence-transformers' fast backends need, takes an older transformers than oarlock does.
bench-pipelines: $(VENV)/has-pretrained
	$(PYTHON) -m venv build/optimum
	build/optimum/bin/pip install --quiet torch==2.13.0 datasets pillow "sentence-transformers[onnx,openvino]"
	$(BIN)/python benchmarks/pipelines.py agreement speed --data $(DATA) --peer-python build/optimum/bin/python

bench-onnx: $(VENV)/has-pretrained
	$(BIN)/python benchmarks/onnx_resampling.py --rounds 7
	$(BIN)/python benchmarks/onnx_recurrent.py
	$(BIN)/python benchmarks/onnx_quantized.py

bench-onnx-resampling: $(VENV)/has-pretrained
	$(BIN)/python benchmarks/onnx_resampling.py

bench-clicks: $(VENV)/has-peers $(VENV)/has-mpi
	$(BIN)/python benchmarks/click_models.py speed
	$(if $(CRITEO),$(BIN)/python benchmarks/click_models.py accuracy $(CRITEO))

bench-all-reduce: $(VENV)/has-peers $(VENV)/has-mpi
	$(BIN)/python benchmarks/all_reduce.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# has-NAME marks the extra NAME as installed.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
