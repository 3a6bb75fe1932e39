"""Where compiled kernels are kept between runs."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

_temporary: list[tempfile.TemporaryDirectory[str]] = []


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


@functools.cache
def directory(name: str) -> Path:
    """A writable folder in the cache, or a temporary one if the cache cannot be written."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        path = Path(os.environ.get("OPWIRE_CACHE_DIR") or Path(home, "opwire"), name).absolute()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, RuntimeError) as error:
        logging.getLogger(__name__).warning(
            "Kernels will be compiled again at each start (%s). Set OPWIRE_CACHE_DIR.", error
        )
        _temporary.append(tempfile.TemporaryDirectory(prefix="opwire-kernels-"))
        path = Path(_temporary[-1].name)
    return path


def remove_temporary() -> None:
    for folder in _temporary:
        folder.cleanup()


def write(path: Path, contents: bytes) -> None:
    """Write a file that other workers may be reading or writing too."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    os.replace(file.name, path)
