"""On a stub's `sys.path`, so that the processes which a model spawns can import what the model does."""
