"""`highball store` serves the rendezvous store in a process of its own, so that it outlives any rank."""

import signal
from collections.abc import Sequence

from highball.common.errors import UsageError
from highball.training.config.flags import Parser, build_config

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser("highball store", f"{description} It holds no state that the ranks cannot post again.")
    parser.add_settings({"dist_url"})
    network = build_config(parser.parse(arguments)).network
    if not network.dist_url:
        raise UsageError("--dist-url is missing. Give the address to listen on, such as tcp://192.0.2.1:9000.")
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # Threads inherit this, so it must precede them.
    from highball.comm.control.addresses import resolve
    from highball.comm.control.store import STANDALONE, host_store

    name, port = network.address()
    host = resolve(name)
    store = host_store(host, port)
    if store is None:
        raise UsageError(
            f"Port {port} of {host} (--dist-url) is in use. If a job is running, one of its ranks serves it."
        )
    store.set(STANDALONE, "1")
    print(f"Serving the store on {host} port {port}. Ctrl-C stops it.", flush=True)
    signal.sigwait(_STOP_SIGNALS)
