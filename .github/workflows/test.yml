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
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends gstreamer1.0-plugins-{base,good} gstreamer1.0-libav
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: mediamtx
          init-shell: none
      - run: echo "$MAMBA_ROOT_PREFIX/envs/tools/bin" >>"$GITHUB_PATH"
      - run: make test ROS_WHEELS=${{ matrix.ros }} TESTS=${{ matrix.tests }}
