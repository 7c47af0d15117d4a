# The programs that `make`, CI and Docker need. The Python packages come from pyproject.toml.
name: bitfold
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - verilator>=5
  - cxx-compiler
  - make
