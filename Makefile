PYTHON ?= python3
PYTEST = .venv/bin/python -m pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

.PHONY: demo test test-slow lint

demo: .venv/.base
	.venv/bin/python train.py --config=configs/omnitube.py:demo

test: .venv/.test
	$(PYTEST) -m "not slow"

test-slow: .venv/.test
	$(PYTEST) -m slow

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
