"""Every file of a run folder: its name, schema, version, writer and reader. docs/run-folder.md is for users.

A reader takes the run's folder. It raises OSError for a file that cannot be read, `Damaged` for one that does not hold
what it should, and RunError for one of a newer format. A writer raises RunError, naming its file. Only `state_files`,
`checkpoints` and the functions of `model_file` that take or give tensors load torch.
"""
