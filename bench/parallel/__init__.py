"""Benchmarks of the parallel components, beside PyTorch on Gloo."""
