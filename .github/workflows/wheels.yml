# Builds what a release would hold, and keeps it as artifacts. It publishes nothing.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pure:
    name: sdists and pure wheels
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install build
      - run: python -m build --sdist --outdir dist kitchen-cpu
      - run: for name in core cuda ascend uc; do python -m build --outdir dist "kitchen-$name"; done
      - uses: actions/upload-artifact@v4
        with:
          name: pure
          path: dist

  cpu:
    name: kitchen-cpu on ${{ matrix.runner }}
    needs: pure
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: pure
          path: dist
      - run: python -m pip install -c constraints.txt cibuildwheel
      - name: Unpack the sdist
        run: mkdir sdist && tar -xzf dist/kitchen_cpu-*.tar.gz -C sdist --strip-components=1
      - run: python -m cibuildwheel --output-dir wheelhouse sdist
      - uses: actions/upload-artifact@v4
        with:
          name: cpu-${{ matrix.runner }}
          path: wheelhouse
