"""Timing jssm beside llama.cpp, and beside what the memory can deliver."""
