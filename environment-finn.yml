# FINN's own environment, since finn-plus pins older releases of several of bitfold's libraries.
# The Python packages come from the dependency group `finn` in pyproject.toml.
name: bitfold-finn
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pytorch-cpu  # FINN imports PyTorch, and PyPI's build would add 5 GB of CUDA libraries
  - numpy=2.4
  - setuptools<70  # Brevitas 0.13.0, which finn-plus pins, imports pkg_resources
