"""Whatever stops an export, the earlier one stays whole, and nothing else stays behind."""

import contextlib
import errno
import os
import signal
import weakref
from collections.abc import Mapping

import numpy as np
import pytest

import jaxquant as jq
from tests.interop.exports import contents

OLD = {name: np.zeros(1000, np.float32) for name in "abc"}
NEW = {name: np.ones(size, np.float32) for name, size in {"a": 1000, "b": 5000}.items()}


def to_folder(folder, weights):
    config = {"tensors": len(weights)}
    jq.interop.save_huggingface(folder / "model", weights, config=config, max_shard_bytes=4000)


def to_file(folder, weights):
    jq.interop.save_gguf(folder / "model/model.gguf", weights, metadata={})


both = pytest.mark.parametrize("save", [to_folder, to_file])


@contextlib.contextmanager
def files_of_at_most(size):
    """The system itself refuses a write part way, as it does on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def failing(function, calls, error):
    """`function`, except that the calls with these numbers raise."""
    count = iter(range(10**6))

    def replacement(*args):
        if next(count) in calls:
            raise error
        return function(*args)

    return replacement


@both
@pytest.mark.parametrize("is_first", [False, True])
def test_a_write_that_is_refused_part_way(tmp_path, save, is_first):
    if not is_first:
        save(tmp_path, OLD)
    before = contents(tmp_path)
    with pytest.raises(OSError, match="Cannot export to .*model.* as it was") as failure:  # noqa: RUF043, SIM117
        with files_of_at_most(10_000):
            save(tmp_path, NEW)
    assert failure.value.errno == errno.EFBIG
    assert contents(tmp_path) == before


@both
def test_a_disk_that_proves_full_only_when_it_is_flushed(tmp_path, monkeypatch, save):
    save(tmp_path, OLD)
    before = contents(tmp_path)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(os, "fsync", failing(os.fsync, {0}, full))
    with pytest.raises(OSError, match="No space left on device") as failure:
        save(tmp_path, NEW)
    assert failure.value.errno == errno.ENOSPC
    assert contents(tmp_path) == before


@pytest.mark.parametrize("error", [PermissionError("denied"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_move_puts_every_file_back(tmp_path, monkeypatch, error):
    to_folder(tmp_path, OLD)
    before, replace = contents(tmp_path), os.replace
    for step in range(9):  # Five old files move out, and four new ones move in.
        monkeypatch.setattr(os, "replace", failing(replace, {step}, error))
        with pytest.raises(OSError if isinstance(error, OSError) else KeyboardInterrupt):
            to_folder(tmp_path, NEW)
        assert contents(tmp_path) == before


def test_earlier_files_that_cannot_be_put_back_are_kept_and_never_mixed(tmp_path, monkeypatch):
    to_folder(tmp_path, OLD)
    before = contents(tmp_path / "model")
    monkeypatch.setattr(os, "replace", failing(os.replace, range(7, 100), OSError("broken")))
    with pytest.raises(OSError, match="Move them back") as failure:
        to_folder(tmp_path, NEW)
    [aside] = (tmp_path / "model").glob(".*")
    assert str(aside) in str(failure.value)
    assert contents(aside) == before
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        jq.interop.load_huggingface(tmp_path / "model")


def test_a_path_of_the_wrong_kind(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError, match="Give a folder"):
        jq.interop.save_huggingface(tmp_path / "file", NEW, config={})
    with pytest.raises(IsADirectoryError, match="Give a file's name"):
        jq.interop.save_gguf(tmp_path, NEW, metadata={})
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_a_missing_or_truncated_shard_of_an_export_is_named(tmp_path):
    to_folder(tmp_path, OLD)
    shard = tmp_path / "model/model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        jq.interop.load_huggingface(shard.parent)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {shard.name}"):
        jq.interop.load_huggingface(shard.parent)


@both
def test_weights_are_held_one_or_two_at_a_time(tmp_path, save):
    alive, counts = [], []

    class Made(Mapping):
        def __getitem__(self, name):
            alive.append(weakref.ref(array := np.ones(4, np.float32)))
            counts.append(sum(ref() is not None for ref in alive))
            return array

        def __iter__(self):
            return iter("abcdefgh")

        def __len__(self):
            return 8

    save(tmp_path, Made())
    assert 1 <= max(counts) <= 2
