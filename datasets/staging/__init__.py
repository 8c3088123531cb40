"""The parts from which datasets/staged.py makes its scenes."""
