name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_NO_CACHE_DIR: "1"  # Linux's torch brings gigabytes of CUDA, and a runner's disk is small.

jobs:
  test:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-latest
            leave-out: ""
          # These overwrite or replace a model that may be open or mapped, which Windows refuses.
          - os: windows-latest
            leave-out: --ignore tests/hosts/test_stateful.py --ignore tests/hosts/test_faults_in_hosts.py
          - os: macos-latest
            leave-out: ""
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python run.py test ${{ matrix.leave-out }}
      - run: python run.py doctor --device cpu
        if: ${{ !cancelled() }}
      - run: python run.py lint
        if: ${{ !cancelled() && runner.os == 'Linux' }}

  oldest:
    name: A1111's pinned versions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - run: python -m pip install -r .ci/a1111-pins.txt playwright pytest pytest-xdist watchdog
      - run: python run.py test
