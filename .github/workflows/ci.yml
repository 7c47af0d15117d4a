name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Lint, tests and notebooks
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          PYTEST_ADDOPTS: -m "not shared_data"  # the data sets are not in the repository

  verify:
    name: Verify the small configs in the Docker image
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag bitfold .
      # A build exits with 0 only if every stage equals the golden ONNX model.
      - name: Build and verify
        run: |
          for config in signs_w1a1_zedboard reduced_sqnet_0125_zcu102 signs_w1a1_finn_zedboard signs_w1a1_finn_zcu102; do
            docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/project" bitfold \
              python flow/build.py "build_configs/$config.json"
          done
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: build/*/report.*
