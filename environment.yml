name: pnode
channels:
  - conda-forge
dependencies:
  - python=3.14 # h5py has no build for 3.15.
  - petsc=*=real*
  - petsc4py>=3.25,<3.27
  - mpich
  - mpi4py>=4.1
  - pip
  - setuptools
  - pip:
      - checkpoint_schedules>=1.0.4
      - numpy>=2.6
      - psutil
      - threadpoolctl
      - torch==2.16.*
      # Examples
      - h5py
      - matplotlib
      - scikit-learn
      - seglearn==1.2.5
      - tqdm
      # Tests, checks and benchmarks
      - import-linter
      - jitcdde==1.8.3
      - mypy==2.5.*
      - pre-commit>=4.7
      - pytest
      - pytest-xdist
      - ruff==0.17.*
      - scipy
      - torchcde==0.2.5
      - torchdde==0.1.3
      - torchdiffeq==0.2.5
      - torchsde==0.2.6
      # Documentation
      - mkdocs==1.6.*
      - mkdocs-material==9.8.*
      - mkdocstrings==1.0.*
      - mkdocstrings-python==2.0.*
