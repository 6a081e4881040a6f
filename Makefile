PYTHON ?= python3

.PHONY: demo test lint

demo: .venv/.base
	.venv/bin/python train.py --config=configs/omnitube.py:demo

test: .venv/.test
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml requirements.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[test]'
	touch $@ .venv/.base
