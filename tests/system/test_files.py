import errno
import os
import sys

import pytest

from nibble.system import files

OLD, NEW = {"a": "1", "b": "1", "stale": "1", "README": "mine"}, {"a": "2", "b": "2", "README": "mine"}


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}


def replace(folder):
    with files.atomic_path(folder, stale=["stale"]) as draft:
        draft.mkdir()
        for name in "ab":
            (draft / name).write_text("2")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    for name, text in OLD.items():
        (tmp_path / "out" / name).write_text(text)
    return tmp_path / "out"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges two folders")
def test_after_every_call_the_folder_is_the_old_or_the_new(folder):
    seen = []

    def look(frame, event, argument):  # A kill could come here.
        if (now := contents(folder)) not in seen:
            seen.append(now)

    sys.setprofile(look)
    try:
        replace(folder)
    finally:
        sys.setprofile(None)
    assert seen == [OLD, NEW]
    assert [path.name for path in folder.parent.iterdir()] == ["out"]


def test_where_folders_cannot_be_exchanged_the_files_are_replaced(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(files, "_exchange", refuse)
    replace(folder)
    assert contents(folder) == NEW


def test_a_link_to_a_folder_stays_a_link(folder):
    (link := folder.with_name("link")).symlink_to(folder)
    replace(link)
    assert link.is_symlink() and contents(folder) == NEW
