import hashlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.client import HostUnavailable
from highball.sites.site import leader
from highball.sites.site.downloads import Downloads


def test_a_download_that_broke_off_goes_on_where_it_stopped_at_the_next_start(tmp_path):
    data = bytes(range(250))
    blob = pb.Blob(digest=hashlib.sha256(data).hexdigest(), size=len(data))
    offsets = []

    def stream(method, request):
        offsets.append(request.offset)
        yield pb.Piece(data=data[request.offset : request.offset + 150])

    client = SimpleNamespace(stream=stream, patiently=lambda call: call())
    with pytest.raises(HostUnavailable):
        Downloads(tmp_path).fetch(client, [blob], "the model")
    again = Downloads(tmp_path)
    assert again.missing_bytes([blob]) == 100
    again.fetch(client, [blob], "the model")
    assert offsets == [0, 150] and again.path(blob).read_bytes() == data


@pytest.mark.parametrize(("down_mbit", "is_told"), [(5, True), (50, False)])
def test_a_site_whose_link_is_slower_than_the_log_is_told_so(monkeypatch, caplog, down_mbit, is_told):
    caplog.set_level("INFO")
    monkeypatch.setattr(leader, "Task", MagicMock())
    session = MagicMock(entries=1, fragments=[], meter=MagicMock(down_mbit=down_mbit))
    session.directive = pb.Directive(host="host", entries=40, log_bytes_per_second=1e6)
    order = leader.Leader(session, MagicMock(), MagicMock(), MagicMock(), None, 100, 16).next_order()
    assert order.action == leader.Action.WAIT
    assert ("too slow ever to catch up: the syncs need 8 Mbit/s" in caplog.text) == is_told
