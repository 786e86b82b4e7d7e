"""Compiling for an H100 on a machine that has none, and counting what the programs launch and move."""
