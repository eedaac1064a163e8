"""The host's fast sync, held to the rule as it is written: whole segments, one thread, and the reference codec."""

import math
import zlib

import numpy as np
import pytest
import torch

from highball.comm.compression import reference, sign_sums
from highball.comm.compression.format import Format
from highball.comm.compression.mask import Mask
from highball.comm.rpc import sites_pb2 as pb
from highball.common.background import run_in_background
from highball.data_parallel.outer import vectors
from highball.data_parallel.outer.aggregation import OuterStep, normalized
from highball.data_parallel.outer.settings import SyncSettings
from highball.data_parallel.outer.vectors import Codec, CompressedVector, Span
from highball.optimizer.stateful import ERROR, WEIGHTS
from highball.sites.host import contributions, global_model
from highball.sites.host.contributions import Inspector, Part
from highball.sites.host.cores import Cores
from highball.sites.host.folder import HostFolder
from highball.sites.host.global_model import GlobalModel
from highball.sites.host.ledger import used_shares
from highball.sites.host.uploads import Uploads
from highball.sites.host.working_tensors import WorkingFiles, WorkingTensors
from highball.sites.layout import Layout
from highball.sites.sync_messages import settings_message
from tests.support.codec_cases import KINDS, vector

LENGTHS = [5, 9001, 4096, 700]
SITES = 7
CASES = {
    "signs": ("diloco", {}),
    "odd blocks": ("diloco", {"quant_bucket_size": 100}),
    "4 bits": ("diloco", {"quant_bits": 4}),
    "stochastic": ("diloco", {"quant_stochastic": True}),
    "top-k": ("sparseloco", {}),
    "exact": ("local", {}),
}


@pytest.fixture(autouse=True)
def short_tiles(monkeypatch):
    monkeypatch.setattr(global_model, "TILE_LENGTH", 2048)
    monkeypatch.setattr(global_model, "_GROUP_LENGTH", 5000)
    monkeypatch.setattr(contributions, "_SCREENED_TILE_LENGTH", 4096)
    monkeypatch.setattr(contributions, "_SITES_AT_ONCE", 3)


class Syncs:
    """A host's global model, and sites of which one sends NaN and one sends too much."""

    def __init__(self, path, case, cores=2, on_disk=False):
        mode, given = CASES[case]
        parameters = [[pb.Parameter(name=str(length), length=length)] for length in LENGTHS]
        segments = [pb.Segment(name=each[0].name, parameters=each) for each in parameters]
        self.layout = Layout(pb.Run(mode=mode, fragments=1, segments=segments))
        self.settings = self.layout.mode.sync_settings(**given)
        self.folder = HostFolder(path)
        self.folder.prepare()
        self.uploads = Uploads(self.folder, 0 if on_disk else math.inf)
        self.model = GlobalModel(self.folder, self.layout, WorkingFiles(self.folder) if on_disk else WorkingTensors())
        self.model._cores = Cores(cores)

    def turn(self, number):
        return pb.Turn(id=number, kind="REGULAR", settings=settings_message(self.settings), round=number - 1)

    def compressed(self, turn, values_for):
        payload = torch.empty(sum(self.layout.payload_sizes(turn)), dtype=torch.uint8)
        split = self.layout.split(turn, payload)
        for span, part in split.payloads:
            split.codec.encode(span, values_for(span.length), None, ("site", 0), part)
        return payload

    def upload(self, site, payload):
        data = payload.numpy().tobytes()
        header = pb.Contribution(site=site, updates=1, tokens=8, checksum=zlib.crc32(data))
        self.uploads.append(self.uploads.find(header, site, [range(len(data))], len(data)), data)
        return header

    def take(self, number):
        """Return the logged entry, and the payloads that went into it."""
        turn = self.turn(number)
        entry = pb.Entry(number=number, sync=pb.Sync(turn=turn))
        payloads = {}
        for site, size in enumerate([math.nan, 8] + [1] * (SITES - 2)):
            torch.manual_seed(100 * number + site)
            payloads[str(site)] = self.compressed(turn, lambda length, size=size: size * torch.randn(length))
            header = self.upload(str(site), payloads[str(site)])
            entry.shares.add(contribution=header, name=str(site), weight=1 + site, scale=1)
        self.model.log(entry, self.uploads.payloads(0), 1e-3, is_stale=True)
        self.uploads.remove(0)
        return entry, payloads

    def tensor(self, kind):
        return torch.cat([self.model.tensors.read(kind, segment) for segment in self.layout.segments])


@pytest.mark.parametrize("case", CASES)
def test_the_log_and_the_weights_do_not_depend_on_the_cores_or_on_where_they_are_kept(tmp_path, case):
    results = []
    for cores, on_disk in ((1, False), (2, True), (7, False)):
        syncs = Syncs(tmp_path / str(cores), case, cores, on_disk)
        for number in (1, 2, 3):
            entry, _ = syncs.take(number)
        assert [share.outcome for share in entry.shares[:3]] == [pb.Share.REJECTED, pb.Share.CLIPPED, pb.Share.ACCEPTED]
        tensors = [syncs.tensor(kind).numpy().tobytes() for kind in (WEIGHTS, ERROR, *syncs.layout.global_kinds)]
        results.append([*tensors, *(syncs.folder.entry(number).read_bytes() for number in (1, 2, 3))])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("case", [case for case in CASES if case != "stochastic"])  # Each tile has its own noise.
def test_a_sync_gives_the_bits_of_the_plain_rule(tmp_path, monkeypatch, case):
    syncs = Syncs(tmp_path, case)
    taken = [syncs.take(number) for number in (1, 2, 3)]
    monkeypatch.setattr(vectors, "kernels_for", lambda device, format: reference)
    layout = syncs.layout
    weights, error, momentum = ({s: torch.zeros(s.length) for s in layout.segments} for _ in range(3))
    for entry, payloads in taken:
        sync = entry.sync
        shares = used_shares(entry)
        mean = {segment: torch.zeros(segment.length) for segment in layout.segments}
        for weight, share in zip(normalized([share.weight for share in shares]), shares, strict=True):
            layout.split(sync.turn, payloads[share.name]).add_to(mean, alpha=weight * share.scale)
        exact = [(Span.whole(segment), values.view(torch.uint8)) for segment, values in mean.items()]
        mean = CompressedVector(Codec(SyncSettings(), 0, 0, torch.device("cpu")), exact)
        step = OuterStep(layout.segments, mean, sync.lr, sync.momentum, sync.turn.round)
        layout.outer.outer_step(step, error, dict.fromkeys(layout.global_kinds, momentum))
        by_length = {segment.length: values for segment, values in error.items()}
        payload = syncs.compressed(sync.turn, by_length.get)
        layout.split(sync.turn, payload).add_to(weights)
        layout.split(sync.turn, payload).add_to(error, alpha=-1)
        for values in error.values():
            values.mul_(syncs.settings.error_decay)

        assert syncs.folder.entry(entry.number).read_bytes()[: sync.payload_bytes] == payload.numpy().tobytes()
        assert sync.payload_checksum == zlib.crc32(payload.numpy())
        assert sync.checksums == [zlib.crc32(values.numpy()) for values in weights.values()]
    assert torch.equal(syncs.tensor(WEIGHTS), torch.cat(list(weights.values())))


@pytest.mark.parametrize("case", CASES)
def test_screening_sees_what_it_sees_between_peers(tmp_path, monkeypatch, case):
    for module in (vectors, contributions):
        monkeypatch.setattr(module, "SAMPLE_VALUES", 4500)
    syncs = Syncs(tmp_path, case)
    for number, kind in enumerate(KINDS, start=1):
        turn = syncs.turn(number)
        payload = syncs.compressed(turn, lambda length, kind=kind: vector(kind, length, 0))
        syncs.upload(kind, payload)
        plain = syncs.layout.split(turn, payload)
        parts = [Part(span, part.storage_offset(), len(part)) for span, part in plain.payloads]
        update = Inspector(plain.codec, parts, turn.id).inspect(pb.Share(), syncs.uploads.payloads(0)[kind])
        if kind == "broken":
            assert math.isnan(update.largest)
        else:
            assert update.largest == plain.largest_value()
            assert torch.equal(update.sample.sort().values, plain.sample().sort().values)


def test_a_payload_whose_last_positions_are_invalid_is_rejected(tmp_path):
    syncs = Syncs(tmp_path, "top-k")
    turn = syncs.turn(1)
    payload = syncs.compressed(turn, lambda length: vector("normal", length, 0))
    payload[-syncs.layout.payload_sizes(turn)[-1] + 2 :] = 255
    share = pb.Share(contribution=syncs.upload("a", payload), name="a", weight=1, scale=1)
    entry = pb.Entry(number=1, sync=pb.Sync(turn=turn), shares=[share])
    syncs.model.log(entry, syncs.uploads.payloads(0), 1e-3, is_stale=True)
    assert entry.shares[0].reason == "a payload that cannot be decoded" and not syncs.tensor(WEIGHTS).any()


@pytest.mark.parametrize("bucket", [32, 64, 512, 2048])
@pytest.mark.parametrize("kind", KINDS)
def test_the_sum_of_signs_equals_the_references(kind, bucket):
    format = Format(bits=1, bucket_size=bucket)
    weights = [0.3, -1.7, 1e-3, 1.0, 0.6]
    for length in (1, bucket, 3 * bucket + 13):
        mask = Mask(length, length)
        payloads = torch.empty(len(weights), format.size(length), dtype=torch.uint8)
        expected, actual = (vector("normal", length, 9) for _ in range(2))
        for seed, (weight, payload) in enumerate(zip(weights, payloads, strict=True)):
            reference.encode(vector(kind, length, seed), None, mask, format, 0, payload)
            reference.add_decoded(payload, mask, format, weight, expected)
        sign_sums.add_signs(payloads.numpy(), weights, format, actual)
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def test_each_core_keeps_torch_to_itself_and_other_threads_keep_their_default():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert Cores().map(lambda _: torch.get_num_threads(), range(9)) == [1] * 9
        assert run_in_background("later", torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
