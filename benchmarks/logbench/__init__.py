"""The parts of log_throughput.py."""
