"""The parts of reaction_times.py. Each measurement gets an empty working directory, and a process of its own."""
