name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default, and the first is for `make test-newest`.
          python-version: |
            3.14
            ${{ matrix.python }}
      # With the TPU compiler, the test that compiles for a TPU runs too.
      - run: make .venv/.test && .venv/bin/python -m pip install --quiet --editable '.[tpu]'
      - run: NEWEST_TESTS=tests .ci/run
