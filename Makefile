PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/keras-resnet tune digits --out runs/demo --depths 8,14 --shortcuts A,B --epochs 15 --export saved_models/digits
	$(BIN)/python examples/write_digits.py runs/digits
	$(BIN)/keras-resnet evaluate saved_models/digits --data runs/digits
	$(BIN)/keras-resnet predict saved_models/digits runs/digits/3/0.png runs/digits/7/0.png --top 3

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
