# Each target does its own set-up. ARGS is passed on: make run ARGS="press=snapkv ratio=0.9"
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PEER := .venv-kvpress
READY := .venv/.ready
INSTALL := pip install --quiet --disable-pip-version-check

.PHONY: run test ui lint bench bench-alone setup

run: $(READY)
	$(BIN)/python -m kvexp $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

ui: $(READY)
	$(BIN)/python -m kvexp ui $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY) $(PEER)/.ready
	$(BIN)/python -m benchmarks.speed $(ARGS) --peer $(PEER)/bin/python

bench-alone: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

setup: $(READY)

.venv/.made $(PEER)/.made: .python-version
	$(PYTHON) -m venv --clear $(@D)
	touch $@

$(READY): .venv/.made pyproject.toml constraints.txt
	$(BIN)/$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

# kvpress is a peer to compare with, never a dependency. The fire that it pins does not import on Python 3.13 or later.
$(PEER)/.ready: benchmarks/speed/peer-requirements.txt $(PEER)/.made
	$(PEER)/bin/$(INSTALL) -r $<
	$(PEER)/bin/$(INSTALL) --no-warn-conflicts 'fire>=0.7'
	touch $@
