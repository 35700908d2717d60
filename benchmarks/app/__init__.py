"""The Django app that the benchmarks and their workers load."""
