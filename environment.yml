# From a clone: conda env create -f environment.yml && conda activate rlnb && jupyter lab notebooks
name: rlnb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10,<3.14
  - pytorch>=2.11
  - numpy
  - matplotlib-base>=3.8
  - jupyterlab>=4.2
  - ipywidgets>=7.7
  - pandas>=2.0
  - scipy>=1.11
  - joblib>=1.4
  - tqdm
  - pip
  - pip:
      # This brings TorchRL from PyPI; conda-forge's is several releases behind.
      - --editable .[test]
