"""Mixers: each is a dataclass of weights that maps `(state, u, length)` to `(state, y)`, u and y being (T, d)."""
