# Builds the files of a release, and keeps them as the run's artifacts. It publishes nothing.
# See "Cutting a release" in CONTRIBUTING.md.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  # This is the version that .ci/run tests with.
  MATURIN: maturin==1.16.0

jobs:
  wheel:
    name: Wheel for ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # Each wheel is built on its own platform, so that it can be run there. The Linux binaries
        # are static, so they need no manylinux container.
        include:
          - { platform: linux-x86_64, runner: ubuntu-24.04 }
          - { platform: linux-aarch64, runner: ubuntu-24.04-arm }
          - { platform: macos-arm64, runner: macos-15 }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build the wheel
        run: |
          pip install "$MATURIN"
          maturin build --release --locked --compatibility pypi --out dist
      - name: Install it, and run a job
        shell: bash
        run: |
          pip install dist/*.whl
          python -c 'import ranklaunch'
          launch --nproc-per-node 4 examples/allreduce.py | tee "$RUNNER_TEMP/output"
          test "$(grep -c 'of 4: the sum is 10$' "$RUNNER_TEMP/output")" = 4
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: diff <(launch --version) <(echo "launch ${GITHUB_REF_NAME#v}")
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.platform }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    name: Source distribution
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build the source distribution
        run: |
          pip install "$MATURIN"
          maturin sdist --out dist
      - name: Check that it holds all that a build needs
        run: |
          pip install dist/*.tar.gz
          launch --version
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
