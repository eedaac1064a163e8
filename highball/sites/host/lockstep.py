"""Who trains on what under --lockstep. It all follows from the plan, which is an entry of the log."""

from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.wire import require
from highball.common.text import abbreviated_list
from highball.sites.ranges import RangeSet


def why_not_a_member(plan: pb.Plan, name: str, report: pb.SiteReport) -> str | None:
    sizes = {member.name: member.sequences for member in plan.members}
    if name not in sizes:
        return f"the run is in lockstep between {abbreviated_list(sizes)}, and {name} is not one of them."
    if sizes[name] != (0 if report.own_data else report.full_sequences):
        return f"the run is in lockstep, and {name} began with {sizes[name]} of its sequences an update."
    return None


def sequences_for(plan: pb.Plan, name: str, request: pb.LeaseRequest, total_steps: int) -> RangeSet:
    """The sites take consecutive parts of each update's sequences, in the order of their names."""
    size = next(member.sequences for member in plan.members if member.name == name)
    require(size and plan.step <= request.first_step <= total_steps, "first step")
    require(request.received <= size * (total_steps - request.first_step), "number of sequences")
    before = sum(member.sequences for member in plan.members if member.name < name)
    per_update = sum(member.sequences for member in plan.members)
    first = (request.first_step - plan.step) * size + request.received
    parts = []
    for update in range(first // size, (first + request.count - 1) // size + 1):
        start = plan.first_sequence + update * per_update + before - update * size
        parts.append(RangeSet.of(start + max(first, update * size), start + (update + 1) * size))
    return RangeSet.union(parts).first(request.count)
