"""Locks between processes, with and without flock."""

import errno
import fcntl
import os

import pytest

from highball.comm.config import NetworkConfig
from highball.comm.control.rendezvous import Rendezvous
from highball.common import locks
from highball.common.errors import UsageError
from highball.training.checkpoints.claim import Claim
from highball.training.checkpoints.storage import Storage
from tests.support import bad_disks
from tests.support.jobs import wait_until


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["flock", "ENOSYS", "ENOLCK"])
def file_system(request, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(fcntl, "flock", fcntl.flock)
    if request.param:
        bad_disks.no_flock(request.param)


def claim(folder, job):
    return Claim(Storage("--checkpoint-path", str(folder)), Rendezvous(NetworkConfig(), 0, 1), job, shared=True)


def test_a_job_holds_its_path_for_as_long_as_any_of_its_replicas_stays(tmp_path, file_system):
    first, second = claim(tmp_path, "ours"), claim(tmp_path, "ours")
    assert first.disk == second.disk
    first.release()

    def is_locked():
        try:
            with locks.locked(tmp_path / ".highball-lock", give_up=lambda: True):
                return False
        except TimeoutError:
            return True

    wait_until(is_locked, 10)
    with pytest.raises(UsageError, match="Another job"):
        claim(tmp_path, "theirs")
    second.release()
    claim(tmp_path, "theirs").release()


def test_the_lock_of_a_process_that_died_on_another_machine_lapses(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(fcntl, "flock", fcntl.flock)
    bad_disks.no_flock(errno.ENOSYS)
    with locks.locked(tmp_path / "a.lock"):
        lines = (tmp_path / "a.lease").read_text().splitlines(keepends=True)
    assert f"pid={os.getpid()}\n" in lines
    (tmp_path / "a.lease").write_text("".join("host=other\n" if "host=" in line else line for line in lines))
    with locks.locked(tmp_path / "a.lock", timeout=0):
        assert "host=other" not in (tmp_path / "a.lease").read_text()
