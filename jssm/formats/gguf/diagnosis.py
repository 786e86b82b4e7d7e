"""Saying what a file is, when it is not a GGUF file that jssm reads."""

from jssm.errors import ModelError

AGAIN = "download it again"
CONVERT = "use a GGUF file of this model, or its folder with config.json and safetensors"


def failed_download(start: bytes) -> str | None:
    """Say, by its first bytes, what a download left in place of a file of any kind."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return f"the file is empty: {AGAIN}"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model: run `git lfs pull`"
    if text.startswith(b"<"):
        return "this is a web page, not the model: download the file's own link, or use hf://"
    return None if any(start) else f"the file starts with zeros, as an unfinished download does: {AGAIN}"


def require_gguf(start: bytes) -> None:
    """Refuse, by its first bytes, a file that is not GGUF of a known version."""
    version = int.from_bytes(start[4:8], "little")
    if start.startswith(b"GGUF") and (version in (2, 3) or len(start) < 8):
        return
    kinds = [
        (start.startswith((b"GGUF\0\0", b"FUGG")), "the file is big-endian GGUF: use a little-endian copy"),
        (
            start.startswith(b"GGUF") and version < 2,
            f"the file is GGUF version {version}, which is too old: {CONVERT}",
        ),
        (
            start.startswith(b"GGUF"),
            f"the file is GGUF version {version}, and jssm reads 2 and 3: update jssm",
        ),
        (start.startswith((b"lmgg", b"fmgg", b"tjgg")), f"the file is in the old GGML format: {CONVERT}"),
        (start[4:9] == b"\0\0\0\0{", "this is a safetensors file: name the folder that holds it"),
        (start.startswith(b"{"), "this is a JSON file: if it is a checkpoint's, name its folder"),
        (start.startswith((b"PK\3\4", b"\x80\2")), f"this is a PyTorch checkpoint or an archive: {CONVERT}"),
    ]
    other = failed_download(start) or f"not a GGUF file: it starts with {start[:24]!r}"
    raise ModelError(next((message for fits, message in kinds if fits), other))
