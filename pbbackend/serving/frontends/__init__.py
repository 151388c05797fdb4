"""Front ends. Each turns one wire protocol into calls on a `ModelSet`, and its error codes into statuses."""
