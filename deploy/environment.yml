# What a hub needs on top of ../binder/environment.yml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - jupyterhub>=5.3,<6
  - git
