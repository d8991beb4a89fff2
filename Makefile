# Every target sets up what it needs in .venv, so a new machine needs only Python and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export ORT_DISABLE_TELEMETRY := 1
# Tests start many Python processes side by side, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
test test-slow: export OPENBLAS_NUM_THREADS := 1

.DEFAULT_GOAL := demo
.PHONY: demo test test-slow lint format

demo: $(VENV)/base.installed
	$(BIN)/samebits demo

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -n auto --dist worksteal

test-slow: $(VENV)/test.installed
	$(BIN)/python -m pytest -n auto -m slow

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/test.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/base.installed: pyproject.toml requirements/base.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/base.txt --editable .
	touch $@

# A list named *.no-deps.txt is for tools whose own pins would hold the product back.
$(VENV)/%.installed: requirements/%.txt $(VENV)/base.installed
	$(PIP) $(if $(findstring .no-deps,$*),--no-deps) -c requirements/base.txt -r $<
	touch $@

include $(wildcard make/*.mk)
