"""The parts of the Ray benchmark. The tests of Ray use its machines too."""
