name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.machine }}
          path: dist/*.whl
