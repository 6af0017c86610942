PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest

.PHONY: demo test test-lowest lint

demo: $(VENV)/.installed
	$(BIN)/keras-resnet tune digits --out runs/demo --depths 8,14 --shortcuts A,B --epochs 15 --export saved_models/digits
	$(BIN)/python examples/write_digits.py runs/digits
	$(BIN)/keras-resnet evaluate saved_models/digits --data runs/digits
	$(BIN)/keras-resnet predict saved_models/digits runs/digits/3/0.png runs/digits/7/0.png --top 3

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The oldest release that setup.py allows of each package. TESTS narrows the run, as in TESTS=tests/serving.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile $(TESTS)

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

# pip can only choose the newest releases. The environment is made anew, because uv keeps any release that fits.
$(LOWEST)/.installed: setup.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --compile-bytecode --python $(LOWEST) --resolution lowest-direct --editable ".[test]"
	touch $@
