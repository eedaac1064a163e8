"""What the host says of its run when it is asked for the status."""

from highball.comm.rpc import sites_pb2 as pb
from highball.data_parallel.outer.link import BYTES_PER_MBIT
from highball.sites.host.members import Site
from highball.sites.host.protocol import HostProtocol

_MAX_GONE_SITES = 1024  # Those with the most tokens are listed.


def status_of(protocol: HostProtocol) -> pb.Status:
    ledger = protocol.ledger
    tokens = ledger.tokens_by_site
    status = pb.Status(
        step=protocol.step,
        total_steps=protocol.rules.total_steps,
        loss=ledger.losses[-1].loss if ledger.losses else None,
        tokens=ledger.tokens,
        pause=protocol.pause,
        finished=protocol.finished,
        sync=protocol.choice.describe(),
        losses=ledger.losses,
    )
    rows = {site.name: _row(site, protocol) for site in protocol.members.sites.values()}
    if any(row.tokens_per_s for row in rows.values()):
        status.seconds_left = max(0, status.total_steps - status.step) * protocol.step_seconds
    gone = sorted({*tokens, *protocol.members.gone} - rows.keys(), key=lambda name: -tokens.get(name, 0))
    for name in gone[:_MAX_GONE_SITES]:
        departure = protocol.members.gone.get(name)
        rows[name] = pb.SiteStatus(name=name, state="gone", note=departure.reason if departure else "")
    for name, row in sorted(rows.items()):
        row.tokens = tokens.get(name, 0)
        status.sites.append(row)
    return status


def _row(site: Site, protocol: HostProtocol) -> pb.SiteStatus:
    report = site.report
    is_working = site.is_training and not protocol.pause and protocol.step < protocol.rules.total_steps
    return pb.SiteStatus(
        name=site.name,
        state=site.state,
        tokens_per_s=site.sequences_per_second * protocol.rules.seq_length if is_working else 0,
        waiting_share=min(1.0, report.waiting_share),
        up_mbit=report.up_mbit,
        down_mbit=report.down_mbit,
        round_trip_ms=1e3 * report.round_trip,
        sequences=report.sequences,
        note=_note(site, protocol),
    )


def _note(site: Site, protocol: HostProtocol) -> str:
    if not site.is_training and 0 < site.report.down_mbit * BYTES_PER_MBIT < protocol.log_bytes_per_second:
        return "its link is too slow to catch up"
    if site.reason:
        return f"{'rejected' if site.is_rejected else 'clipped'} for {site.reason}"
    return "it trains on its own data" if site.report.own_data else ""
