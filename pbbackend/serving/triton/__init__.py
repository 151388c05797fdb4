"""What is specific to Triton: config.pbtxt, the module that a model.py imports, and the worker that runs it."""
