import errno
import fcntl
import logging
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from draftwood.spec.errors import UserError
from draftwood.spec.utils import cache
from draftwood.spec.utils.cache import GB, DiskCache, cache_root, entry_name

SIZE = 1000


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("DRAFTWOOD_CACHE_GB", str(4.5 * SIZE / GB))
    monkeypatch.setattr(cache, "KEPT_FREE_BYTES", SIZE)
    monkeypatch.setattr(cache, "PIECE_BYTES", 300)
    monkeypatch.setattr(cache, "log", logging.getLogger(__name__))
    return tmp_path / "cache"


def name(number):
    return entry_name("test", bytes([number]))


def data(number):
    return random.Random(number).randbytes(SIZE)


def store(*numbers):
    job = DiskCache()
    for number in numbers:
        job.write(name(number), [data(number)])


def held(root):
    return [number for number in range(20) if (root / name(number)).exists()]


def test_sources_that_are_cut_in_another_place_get_another_name():
    assert len({entry_name("a", b"xy", b"z"), entry_name("a", b"x", b"yz"), entry_name("a", b"xyz")}) == 3


def test_an_entry_comes_back_and_only_its_owner_can_read_it(root):
    store(1)
    assert DiskCache().read(name(1)) == data(1) and DiskCache().read(name(2)) is None
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, *root.iterdir())] == [0o700, 0o600]


def test_any_damage_is_a_miss_that_leaves_zeros_and_the_next_write_mends_it(root):
    store(1, 2)
    path, rng = root / name(1), random.Random(0)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in rng.sample(range(len(whole)), 30)]
    cut = [whole[:at] for at in (0, 7, SIZE, len(whole) - 1)]
    for damaged in (*flipped, *cut, whole + b"\0", bytes(len(whole)), (root / name(2)).read_bytes()):
        path.write_bytes(damaged)
        assert not DiskCache().read_into(name(1), [into := bytearray(SIZE)]) and not any(into)
        assert DiskCache().read(name(1)) is None
    store(1)
    assert path.read_bytes() == whole


def test_another_users_entry_is_not_trusted(root, monkeypatch):
    store(1)
    if os.geteuid() == 0:
        os.chown(root / name(1), 4321, 4321)
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    assert DiskCache().read(name(1)) is None


def test_the_least_recently_used_entry_goes_first(root):
    store(0, 1, 2, 3)
    for number in range(4):
        os.utime(root / name(number), (number, number))
    DiskCache().read(name(0))
    store(4)
    assert held(root) == [0, 2, 3, 4]


def test_a_job_that_is_larger_than_the_limit_keeps_its_first_entries_and_says_so_once(root, caplog):
    store(10, 11)
    with caplog.at_level(logging.INFO):
        store(*range(8))
    assert held(root) == [0, 1, 2, 3]
    assert [record.getMessage().split(": ")[1] for record in caplog.records] == ["DRAFTWOOD_CACHE_GB is reached"]


def test_an_entry_that_cannot_fit_evicts_nothing(root):
    store(1)
    DiskCache().write(name(2), [bytes(5 * SIZE)])
    assert held(root) == [1]


def test_only_our_own_files_are_deleted(root, tmp_path):
    (root / "inner").mkdir(parents=True)
    theirs = [root / "notes.draftwood", root / "model.safetensors", root / "inner" / name(9), tmp_path / "linked"]
    for path in (*theirs, left_by_a_kill := root / f"{name(9)}.a1b2_c3.partial"):
        path.write_bytes(bytes(2 * SIZE))
        os.utime(path, (0, 0))
    (root / name(8)).symlink_to(theirs[-1])
    store(0, 1, 2, 3)
    assert all(path.exists() for path in theirs) and not left_by_a_kill.exists()
    assert held(root) == [0, 1, 2, 3, 8]


def test_a_file_that_is_still_being_written_is_left_alone(root):
    root.mkdir()
    with (path := root / f"{name(9)}.abc.partial").open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        store(1)
        assert path.exists()
    store(2)
    assert not path.exists()


def test_the_last_of_a_disk_is_left_free(root, monkeypatch):
    usage = shutil.disk_usage(root.parent)._replace(free=SIZE + 10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    store(1)
    assert held(root) == []


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_write_that_fails_leaves_nothing_behind(root, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    store(1)
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    store(2)
    assert os.listdir(root) == [name(1)] and DiskCache().read(name(1)) == data(1)


def test_a_file_in_place_of_the_folder_is_left_alone(root):
    root.write_text("mine")
    store(1)
    assert DiskCache().read(name(1)) is None and root.read_text() == "mine"


def test_jobs_that_evict_each_other_never_read_wrong_bytes(root):
    def work(seed):
        for number in random.Random(seed).choices(range(8), k=150):
            assert DiskCache().read(name(number)) in (None, data(number))
            store(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    store(9)
    assert len(os.listdir(root)) == 4


def test_a_limit_of_0_neither_reads_nor_writes(root, monkeypatch):
    store(1)
    monkeypatch.setenv("DRAFTWOOD_CACHE_GB", "0")
    store(2)
    assert DiskCache().read(name(1)) is None and held(root) == [1]


@pytest.mark.parametrize("text", ["-1", "nan", "inf", "1e308", "lots"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("DRAFTWOOD_CACHE_GB", text)
    with pytest.raises(UserError, match="DRAFTWOOD_CACHE_GB must be a number"):
        DiskCache()


def test_the_folder_follows_the_usual_variables(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", "~/mine")
    assert cache_root() == Path("/home/a/mine")
    monkeypatch.setenv("DRAFTWOOD_CACHE_ROOT", "")
    assert cache_root() == Path("/xdg/draftwood")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_root() == Path("/home/a/.cache/draftwood")
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(os, "getuid", lambda: 987654)
    assert cache_root() is None
    store(1)
    assert DiskCache().read(name(1)) is None
