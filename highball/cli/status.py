"""`highball status` shows a host's run."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostClient
from highball.comm.rpc.invite import INVITE_HELP, host_and_port, read_invite
from highball.sites.config import parse_address
from highball.sites.status.server import StatusServer
from highball.sites.status.summary import as_data, as_text
from highball.training.config.flags import Parser


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser("highball status INVITE", description)
    parser.add_argument("invite", nargs="?", metavar="INVITE", help=INVITE_HELP)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print one JSON object.")
    form.add_argument("--serve", metavar="[HOST:]PORT", help="Serve a live page, by default on loopback alone.")
    parsed = parser.parse(arguments)
    address = None if parsed.serve is None else parse_address("--serve", parsed.serve, "127.0.0.1", lowest_port=0)
    with closing(HostClient(read_invite(parsed.invite))) as client:
        status = client.call("GetStatus", pb.Empty())
        if address is None:
            print(json.dumps(as_data(status)) if parsed.json else as_text(status))
            return
        with StatusServer(client, status, *address) as server, suppress(KeyboardInterrupt):
            print(f"The status is at http://{host_and_port(address[0], server.server_port)}/", flush=True)
            server.serve_forever()
