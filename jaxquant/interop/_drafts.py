"""Writing an export beside the earlier one, which it replaces only once it is whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_PREFIX = ".jaxquant-"


@contextlib.contextmanager
def draft_of_file(path: Path) -> Iterator[Path]:
    """Give a path to write to. When the block ends, that file replaces `path` in one step."""
    target = Path(os.path.realpath(path))  # A link stays a link.
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"Cannot export to {path}, which is not a file. Give a file's name.")
    with _drafts_in(target.parent, path) as drafts:
        yield drafts / target.name
        _finish(drafts / target.name, target)
        os.replace(drafts / target.name, target)


@contextlib.contextmanager
def draft_of_folder(folder: Path, is_replaced: Callable[[str], object], key: str) -> Iterator[Path]:
    """Give an empty folder to write to. When the block ends, its files move into `folder`.

    They replace the files whose names pass `is_replaced`, and all others stay. No system moves
    several files in one step. So `key`, the file that readers open first, is absent meanwhile, and
    a process that is killed just then leaves no mixture of two exports that would load.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Cannot export to {folder}, which is a file. Give a folder.")
    with _drafts_in(folder, folder) as drafts:
        yield drafts
        new = sorted(drafts.iterdir(), key=lambda file: file.name == key)
        for file in new:
            _finish(file, folder / file.name)
        old = [file for file in folder.iterdir() if is_replaced(file.name) and not file.is_dir()]
        old.sort(key=lambda file: file.name != key)
        aside = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}earlier-", dir=folder))
        moves = [(file, aside / file.name) for file in old]
        _move_all(moves + [(file, folder / file.name) for file in new], aside)
        shutil.rmtree(aside, ignore_errors=True)


def _move_all(moves: list[tuple[Path, Path]], aside: Path) -> None:
    """Make every move, or undo those that were made."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException as cause:
        try:
            for source, target in reversed(begun):
                if not os.path.lexists(source):
                    os.replace(target, source)
        except OSError as error:
            raise _StrandedError(
                f"Cannot export to {aside.parent} ({cause!r}), nor undo that ({error}). The "
                f"earlier files that are missing there are in {aside}. Move them back."
            ) from error
        aside.rmdir()
        raise


class _StrandedError(OSError):
    """An earlier export could not be put back in its place."""


@contextlib.contextmanager
def _drafts_in(folder: Path, target: Path) -> Iterator[Path]:
    """Give a hidden folder inside `folder`. A failure removes it, and any folder made for it."""
    made = [parent for parent in (folder, *folder.parents) if not os.path.lexists(parent)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=_PREFIX, dir=folder, ignore_cleanup_errors=True
        ) as drafts:
            yield Path(drafts)
    except BaseException as error:
        with contextlib.suppress(OSError):
            for parent in made:
                parent.rmdir()
        if not isinstance(error, OSError) or isinstance(error, _StrandedError):
            raise
        message = (
            f"Cannot export to {target}: {error.strerror or error}. Any earlier export there is as "
            "it was. Choose a writable place with room for the whole new export."
        )
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _finish(draft: Path, target: Path) -> None:
    """Put `draft` on the disk, which may only now prove full, with the mode of any `target`."""
    with open(draft, "r+b") as stream:
        os.fsync(stream.fileno())
    with contextlib.suppress(OSError):  # There may be no target, and some systems have no modes.
        shutil.copymode(target, draft)
