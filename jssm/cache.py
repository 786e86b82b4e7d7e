"""Compiled code, kept on disk between runs."""

import contextlib
import functools
import os
import sys
import uuid
from pathlib import Path

import platformdirs
import xxhash

MOST_BYTES = 1 << 29
"""The size of each kind of cache. Past it, the least recently used entries go."""

_CHECKSUM_BYTES = 16


def cache_folder(kind: str) -> Path:
    root = os.environ.get("JSSM_CACHE_DIR") or platformdirs.user_cache_dir("jssm")
    return Path(root).expanduser() / kind


def digest_of_sources(folder: Path, key: str) -> str:
    """Give a name for whatever the Python files under a folder make of `key`."""
    return xxhash.xxh3_128_hexdigest(_sources(folder) + key.encode())


@functools.cache
def _sources(folder: Path) -> bytes:
    return b"".join(map(digest_of_file, sorted(folder.rglob("*.py"))))


@functools.cache
def digest_of_file(path: Path) -> bytes:
    return xxhash.xxh3_128_digest(path.read_bytes())


class DiskCache:
    """Bytes by key, in a folder that processes share without locks.

    Entries are machine code, so each has a checksum, and a damaged one counts as absent. A folder that
    cannot be written is still read.
    """

    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self._path, self._most_bytes = folder, most_bytes  # JAX logs `_path`
        self._bytes_until_trim = 0

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            entry = (self._path / key).read_bytes()
            checksum, value = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
            if checksum == xxhash.xxh3_128_digest(value):
                mark_used(self._path / key)
                return value
        _announce_compiling()
        return None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(parents=True, exist_ok=True)
            partial = self._path / f"{uuid.uuid4().hex}.partial"
            try:
                partial.write_bytes(xxhash.xxh3_128_digest(value) + value)
                partial.replace(self._path / key)
            finally:
                partial.unlink(missing_ok=True)
            self._bytes_until_trim -= len(value)
            if self._bytes_until_trim < 0:  # listing the folder for each entry would be slow
                self._bytes_until_trim = self._most_bytes // 16
                trim(self._path, self._most_bytes - self._bytes_until_trim)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def trim(folder: Path, most_bytes: int) -> None:
    """Delete the least recently used files until the rest fit. The latest always stays."""
    files = []
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            if path.is_file():
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files)[:-1]:
        if total <= most_bytes:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        total -= size


def keep_compiled_programs() -> None:
    """Keep XLA's programs in the cache folder, unless JAX has been given a folder of its own.

    This is a global setting of JAX, so the library leaves it to the application.
    """
    import jax
    from jax._src import compilation_cache

    if jax.config.values["jax_compilation_cache_dir"] is None:
        # JAX's own store never replaces a damaged entry, and cannot be both bounded and read-only.
        compilation_cache.get_file_cache = lambda path: (DiskCache(Path(path)), path)  # type: ignore[assignment, return-value]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@functools.cache
def _announce_compiling() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("jssm is compiling for this model and machine. Later runs start sooner.", file=sys.stderr)
