# The alternative to make: run `micromamba create -f environment.yml` in the checkout.
name: hexp
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      # conda-forge's builds of torch, transformers, NumPy and pandas are older than hexp requires, so pip installs them.
      - --constraint constraints.txt
      - --editable .[dev]
