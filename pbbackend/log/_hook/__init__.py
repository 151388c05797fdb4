"""The start-up hook. This folder goes first on PYTHONPATH, so Python imports its `sitecustomize` as it starts."""
