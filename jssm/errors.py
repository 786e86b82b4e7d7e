"""The errors that jssm raises on purpose."""

from typing import Any


class ModelError(Exception):
    """A file that cannot be run, and why. If only some requests of a call failed, `results` has them all."""

    def __init__(self, *args: object, results: Any = None) -> None:
        super().__init__(*args)
        self.results = results
