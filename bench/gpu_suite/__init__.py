"""The measures of bench/gpu.py."""
