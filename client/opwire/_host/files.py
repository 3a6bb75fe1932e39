"""Mapped reads, atomic writes, and the checks that come before them."""

import mmap
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opwire_ops.errors import Error, InvalidArgument


def bad_file(problem: str) -> InvalidArgument:
    return InvalidArgument(problem, "BAD_FILE")


def is_lfs_pointer(start: bytes) -> bool:
    """Whether a file that starts so is what Git leaves when it has not fetched a large file."""
    return start.startswith(b"version https://git-lfs.")


def holds_data(path: Path) -> bool:
    """Whether writing `path` would replace anything. Raises if it cannot be written."""
    target = Path(os.path.realpath(path))
    try:
        if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            problem = f"{target.parent} is not a writable folder"
        elif not target.exists():
            return False
        elif not target.is_file():
            problem = "it is a folder" if target.is_dir() else "it is not a regular file"
        elif not os.access(target, os.W_OK):  # A rename would ignore this.
            problem = "it is read-only"
        else:
            return target.stat().st_size > 0
    except OSError as error:
        problem = str(error.strerror).lower()
    raise bad_file(f"cannot write {path}: {problem}.")


def would_destroy(path: Path, contents: str) -> InvalidArgument:
    return bad_file(
        f"cannot write {path}: that would destroy {contents}. Choose another name, or delete it."
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file to write, which takes the place and the permissions of `path` on success."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".opwire-{secrets.token_hex(6)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        partial.chmod(mode)
        partial.replace(target)
    except Error:  # A lost connection is an OSError too.
        raise
    except OSError as error:
        raise bad_file(f"cannot write {path}: {error}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def mapped(path: Path) -> mmap.mmap:
    """A regular file's contents, which are read only where they are touched."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise bad_file(f"cannot read {path}: it is empty, or not a file.")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except InvalidArgument:
        raise
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
        raise bad_file(f"cannot read {path}: {problem.lower()}.") from None
