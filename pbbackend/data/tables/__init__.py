"""Tables, read with pyarrow. Only a source that is a table imports this package."""

from pbbackend.data.tables._load import load_tables, read_as_trained

__all__ = ["load_tables", "read_as_trained"]
