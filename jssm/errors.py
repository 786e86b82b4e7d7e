"""The errors that jssm raises on purpose."""


class ModelError(Exception):
    """A file that cannot be run, and why."""
