"""Replacing a file in one step."""

import glob
import os
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one whole.

    The content goes to a hidden `.partial` file first. One that a killed process left is removed here.
    """
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device: pass the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name[:50]}"
    for leftover in path.parent.glob(f"{glob.escape(stem)}.*.partial"):
        with suppress(OSError):
            _remove_unless_held(leftover)
    while not _write_through(path.with_name(f"{stem}.{uuid.uuid4().hex}.partial"), path, content):
        pass


def _write_through(partial: Path, path: Path, content: bytes) -> bool:
    """False if another writer took `partial` for a leftover, in the instant before or after it was held."""
    file = partial.open("xb")
    try:
        with file:
            _hold(file)
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except FileNotFoundError:
        if partial.exists():
            raise
        return False
    finally:
        partial.unlink(missing_ok=True)
    return True


if sys.platform == "win32":  # where an open file cannot be removed

    def _hold(file: BinaryIO) -> None:
        pass

    def _remove_unless_held(path: Path) -> None:
        path.unlink()

else:
    import fcntl

    def _hold(file: BinaryIO) -> None:
        """Lock the file until it is closed, or its process dies."""
        with suppress(OSError):  # on a file system without locks, nothing is removed either
            fcntl.flock(file, fcntl.LOCK_EX)

    def _remove_unless_held(path: Path) -> None:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
