PYTHON ?= python3
NEWEST ?= python3.14
# What a new Python or JAX is likeliest to break. `NEWEST_TESTS=tests` runs all the quick tests.
NEWEST_TESTS ?= tests/test_library.py tests/models/test_rgtr.py tests/formats/test_weight_files.py \
	tests/models/test_initial_values.py
INSTALL = -m pip install --quiet --no-compile
PYTEST = -m pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

.PHONY: demo test test-slow test-newest lint

demo: .venv/.base
	.venv/bin/python train.py --config=configs/omnitube.py:demo

test: .venv/.test
	.venv/bin/python $(PYTEST) -m "not slow"

test-slow: .venv/.test
	.venv/bin/python $(PYTEST) -m slow

test-newest: .venv-newest/.test
	.venv-newest/bin/python $(PYTEST) -m "not slow" $(NEWEST_TESTS)

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml requirements.txt | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable .
	touch $@

.venv/.test: pyproject.toml requirements.txt | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable '.[test]'
	touch $@ .venv/.base

.venv-newest/.test: pyproject.toml requirements.txt
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/python $(INSTALL) --upgrade jax --editable '.[test-without-torch]'
	touch $@
