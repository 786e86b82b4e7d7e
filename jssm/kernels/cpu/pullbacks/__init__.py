"""Tuned backward passes. Each takes a kernel's weights, its state, and its inputs with the cotangents of its
results, and gives the cotangents of the state and inputs."""
