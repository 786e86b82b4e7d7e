"""Timing jssm beside llama.cpp, and beside what the memory and the cores can deliver."""
