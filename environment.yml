# The course on the CPU, with conda. binder/environment.yml holds the same packages.
name: nanlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu=2.13.0
  - jupyterlab>=4.4,<5
  - ipywidgets>=8.1,<9
  - matplotlib-base>=3.9
  - mpmath>=1.3
  - nbgitpuller>=1.2
  - pip
  - pip:
      - --editable .
