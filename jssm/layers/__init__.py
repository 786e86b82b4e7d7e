"""Mixers: dataclasses of weights that map `(state, u, length)` to `(state, y)`, u and y being (T, d)."""
