import threading

from highball.common.background import JobThread


def test_a_thread_outlasts_jobs_that_their_callers_give_up():
    """As when a site's connection breaks while the host reads its lease."""
    thread = JobThread("test")
    begun, may_end = threading.Event(), threading.Event()
    ran = []
    running = thread.submit(lambda: (begun.set(), may_end.wait(10)))
    queued = thread.submit(lambda: ran.append("queued"))
    begun.wait(10)
    running.cancel()
    queued.cancel()
    may_end.set()
    assert thread.submit(lambda: "alive").result(10) == "alive" and not ran
    thread.close()
