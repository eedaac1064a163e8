"""An elastic job whose replicas are started, and watched, one by one."""

import json
import os
import signal
import time
from functools import partial

from highball.comm.control.addresses import free_loopback_url
from tests.support import faults, pretending
from tests.support.jobs import layout, wait_until

HEARTBEAT_TIMEOUT = 4
SLACK = 3  # The tests share their cores; benchmarks.elastic holds the real limits.


def stop(*machines):
    for running in machines:
        os.kill(running.process.pid, signal.SIGTERM)
    return [running.wait().fails(1, "stopped by a signal") for running in machines]


class Fleet:
    def __init__(self, job, stages, replicas, mode, *flags, fault=None):
        self.job, self.stages, self.url = job, stages, free_loopback_url()
        job.folder.mkdir(exist_ok=True)
        self.notes = job.folder / "shared-models.jsonl"
        self.flags = [*layout(stages, replicas, mode), "--elastic", "--dist-url", self.url, "--total-steps", 10**5]
        self.flags += ["--heartbeat-timeout", HEARTBEAT_TIMEOUT, "--lr", 1e-3, *flags]
        self.fault = partial(faults.note_global_models, self.notes, 0.03, *([fault] if fault else []))

    def start(self, replica=None, *flags, host=None, **options):
        ranks = [] if replica is None else ["--ranks", f"{replica * self.stages}-{(replica + 1) * self.stages - 1}"]
        fault = partial(pretending.on_host, host, self.fault) if host else self.fault
        return self.job.start(*self.flags, *ranks, *flags, fault=fault, **options)

    def rows(self):
        lines = self.notes.read_text().split("\n")[:-1] if self.notes.exists() else []
        return [json.loads(line) for line in lines]

    def wait_for_members(self, *members, updates=3):
        """Returns how long it took until each of them had finished an update with just those members."""
        since = time.time()

        def times(replica):
            return [
                row[1]
                for row in self.rows()
                if row[0] == replica * self.stages and row[1] > since and sorted(row[4]) == list(members)
            ]

        wait_until(lambda: all(len(times(replica)) >= updates for replica in members), 90)
        return max(times(replica)[0] for replica in members) - since

    def updates_of(self, replica):
        return [row[2] for row in self.rows() if row[0] == replica * self.stages]

    def assert_one_run(self):
        """After any number of transactions, every rank that holds a chunk has the same bits in it.

        The exception is a replica that was cut off with the others' votes, while they redid that one without it.
        """
        rows = self.rows()
        quorums = {(heeded, frozenset(members)) for _, _, _, heeded, members, _ in rows}
        seen, compared = {}, 0
        for rank, _, update, heeded, members, sums in rows:
            others = set(members) - {rank // self.stages}
            if any(number == heeded and quorum <= others for number, quorum in quorums):
                continue
            for name, checksum in sums.items():
                compared += (heeded, name) in seen
                assert seen.setdefault((heeded, name), checksum) == checksum, (rank, update, heeded, name)
        assert compared
