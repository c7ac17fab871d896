name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.ros }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", ros: jazzy, tests: "" }
          - { python: "3.12", ros: jazzy, tests: "" }
          - { python: "3.12", ros: kilted, tests: test/node }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            setup.py
            dev/requirements*.txt
      - run: make test ROS_WHEELS=${{ matrix.ros }} TESTS=${{ matrix.tests }}
