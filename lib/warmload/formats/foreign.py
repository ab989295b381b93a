"""Recognising the things that get saved under a checkpoint's name."""

SNIFF_BYTES = 64
GGUF_START = b"GGUF"
ZIP_START = b"PK\x03\x04"

_DOWNLOAD_AGAIN = "Download the model again."
_SIGNATURES = {
    "pointer": (b"version https://git-lfs",),
    ".gguf": (GGUF_START,),
    ".ckpt": (ZIP_START, b"\x80\x02", b"\x80\x03", b"\x80\x04"),
    "page": (b"<",),
    "json": (b"{",),
}
_DESCRIPTIONS = {
    "empty": f"is empty. {_DOWNLOAD_AGAIN}",
    "zeros": "begins with zeros, as an unfinished download does. Let it finish, or download the model again.",
    "pointer": "is a Git LFS pointer, not the model. Run `git lfs pull`, or download the model.",
    "page": f"is a web page, probably a login or error page. {_DOWNLOAD_AGAIN}",
    "json": f"is JSON text, probably a server's error message. {_DOWNLOAD_AGAIN}",
    ".gguf": "is a GGUF file under the wrong extension. End its name in .gguf, and load it in Forge or Neo.",
    ".ckpt": "is a PyTorch pickle or zip archive under the wrong extension. If you trust it, end its name in .ckpt.",
    ".safetensors": "is a safetensors file under the wrong extension. End its name in .safetensors.",
}


def is_safetensors(file_name: str) -> bool:
    return file_name.lower().endswith((".safetensors", ".sft"))


def is_gguf(file_name: str) -> bool:
    return file_name.lower().endswith(".gguf")


def format_of(start: bytes) -> str | None:
    """From a file's first bytes."""
    if not any(start):
        return "zeros" if start else "empty"
    if any(start[:4]) and start[4:10] == b'\0\0\0\0{"':
        return ".safetensors"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((name for name, signatures in _SIGNATURES.items() if text.startswith(signatures)), None)


def describe_foreign(start: bytes, expected: str = "safetensors") -> str:
    """Completes the sentence "<file> ..." for a file whose first bytes are not what its name promises."""
    return _DESCRIPTIONS.get(format_of(start) or "", f"is not a {expected} file. {_DOWNLOAD_AGAIN}")
