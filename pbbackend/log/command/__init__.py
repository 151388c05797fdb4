"""`pbbackend exec`: one log for a command's whole process tree. What runs in its Pythons is in ../startup."""
