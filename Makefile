PYTHON ?= python3
NEWEST ?= python3.14
PYTEST = -m pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

.PHONY: demo test test-slow test-newest lint

demo: .venv/.base
	.venv/bin/python train.py --config=configs/omnitube.py:demo

test: .venv/.test
	.venv/bin/python $(PYTEST) -m "not slow"

test-slow: .venv/.test
	.venv/bin/python $(PYTEST) -m slow

test-newest:
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade jax --editable '.[test-without-torch]'
	.venv-newest/bin/python $(PYTEST) -m "not slow"

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[test]'
	touch $@ .venv/.base
