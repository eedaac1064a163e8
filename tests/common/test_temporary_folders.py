"""A temporary folder is removed only when its process is known to have ended."""

import errno
import fcntl

from highball.common.in_use import temporary_folder
from tests.support import bad_disks


def test_a_folder_whose_lock_was_refused_is_not_taken_for_abandoned(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fcntl.flock)  # So that it can be restored.
    bad_disks.no_flock(errno.ENOLCK)
    with temporary_folder(parent=tmp_path) as live:
        monkeypatch.undo()
        with temporary_folder(parent=tmp_path):
            assert live.is_dir()
    assert not list(tmp_path.iterdir())
