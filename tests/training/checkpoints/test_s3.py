import socket
import subprocess
import sys

import fsspec
import pytest

from highball.comm.control.addresses import free_loopback_url
from tests.support import plain
from tests.support.jobs import layout, wait_until


@pytest.fixture
def bucket(monkeypatch):
    port = int(free_loopback_url().rsplit(":")[-1])
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in {**settings, "DEFAULT_REGION": "eu-west-1", "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: _listens(port))
            files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
            files.mkdir("runs", region_name="eu-west-1")
            yield files
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_checkpoints_on_s3_resume_exactly_after_a_kill_and_refuse_a_second_job(job, bucket):
    flags = [
        *layout(1, 2, "cocktail_sgd"),
        "--total-scheduler-steps",
        50,
        "--checkpoint-steps",
        2,
        "--keep-checkpoints",
        2,
    ]
    remote = job.variant("remote", *flags, "--checkpoint-path", "s3://runs/mine")
    bucket.pipe_file("runs/mine/notes.txt", b"mine")
    running = remote.start("--total-steps", 10**6)
    wait_until(lambda: len(remote.records()) >= 8)
    remote.run().fails(2, "Another job is using --checkpoint-path s3://runs/mine")
    running.kill()

    total = remote.column("step")[-1] + 3
    assert "Resuming from step" in remote.run("--total-steps", total).ok().stdout
    job.run(*flags, "--total-steps", total).ok()
    plain.assert_same_weights(
        remote.exported_model("--checkpoint-path", "s3://runs/mine"), job.exported_model(), atol=0
    )
    names = [path.rsplit("/")[-1] for path in bucket.ls("runs/mine")]
    assert len(names) == 4 and names[:2] == ["config.yaml", "notes.txt"]
    job.run("--checkpoint-path", "s3://absent/run").fails(2, "s3://absent/run")
