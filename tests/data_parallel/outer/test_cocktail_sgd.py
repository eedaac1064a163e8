import copy

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

from highball.comm.compression.mask import choose_mask
from highball.comm.compression.reference import positions
from highball.comm.transport.group import Group
from highball.comm.transport.groups import Groups, build_group
from highball.comm.transport.streams import CPU
from highball.data_parallel.config import CompressionConfig
from highball.optimizer.chunks import Chunk, Weight
from highball.optimizer.config import OptimizerConfig
from highball.optimizer.flat import FlatWeights
from highball.optimizer.pools import Pools
from tests.support import plain
from tests.support.jobs import layout, stored_tensors
from tests.support.local import data_parallel_for
from tests.support.ranks import on_ranks
from tests.support.simulation import compress, flat_chunks


def simulate(model, sequences, replicas, updates, exact_updates, sync_every, bits, topk, mask_ratio):
    """The rule, with dense vectors in one process. Returns the mean losses, and leaves the result in `model`."""
    models = [copy.deepcopy(model) for _ in range(replicas)]
    xs, g = [flat_chunks(replica) for replica in models], flat_chunks(model)
    e = {name: torch.zeros_like(vector) for name, vector in g.items()}
    optimizers = [plain.adamw(list(replica.parameters()), 1e-2, eps=1e-2) for replica in models]
    schedules = [transformers.get_linear_schedule_with_warmup(optimizer, 0, updates) for optimizer in optimizers]
    losses, syncs = [], 0
    for update in range(updates):
        batch = plain.batch_at(sequences, update, 4 * replicas)
        shares = [batch] * replicas if update < exact_updates else batch.split(4)
        own_losses = [replica(share, labels=share).loss for replica, share in zip(models, shares, strict=True)]
        torch.autograd.backward(own_losses)
        losses.append(torch.stack(own_losses).mean().item())
        if update > exact_updates and (update - exact_updates) % sync_every == 0:
            for name, aggregator in ((name, aggregator) for name in g for aggregator in range(replicas)):
                start, stop = (len(g[name]) * edge // replicas for edge in (aggregator, aggregator + 1))
                mask = choose_mask("random_rolling", mask_ratio, stop - start, f"{name}/{aggregator}", 1, syncs)
                at = start + positions(mask, torch.device("cpu"))
                cs = [compress(x[name][at] - g[name][at], bits, topk) for x in xs]
                s = sum((c * (1 / replicas) for c in cs), e[name][at])  # In this order, since rounding breaks ties.
                s_hat = compress(s, bits, topk)
                e[name][at] = s - s_hat
                g[name][at] += s_hat
                for x, c in zip(xs, cs, strict=True):
                    x[name][at] += s_hat - c
            syncs += 1
        for replica, optimizer, schedule in zip(models, optimizers, schedules, strict=True):
            nn.utils.clip_grad_norm_(replica.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            replica.zero_grad()
        for name in g if update < exact_updates else ():
            g[name].copy_(xs[0][name])
    for name in g:
        g[name].copy_(torch.stack([x[name] for x in xs]).mean(dim=0) + e[name])
    return losses


@pytest.mark.parametrize(
    ("stages", "replicas", "exact_updates", "sync_every", "settings"),
    [(1, 2, 0, 1, None), (2, 2, 3, 1, None), (2, 2, 3, 1, (4, 0.5, 0.4)), (1, 3, 0, 2, (8, 0.5, 1.0))],
    ids=["defaults", "switch-over-stages", "h3-script", "three-replicas-every-other-update"],
)
def test_it_follows_a_simulation_of_its_rule(job, corpus, stages, replicas, exact_updates, sync_every, settings):
    expected = AutoModelForCausalLM.from_pretrained(job.model)
    sequences = plain.byte_sequences(corpus)
    losses = simulate(expected, sequences, replicas, 12, exact_updates, sync_every, *(settings or (4, 0.2, 0.1)))

    env = dict(zip(("QUANT_BITS", "TOPK_RATIO", "RANDOMP_RATIO"), map(str, settings or ()), strict=False))
    # A large epsilon keeps Adam's steps unequal, so that rounding does not decide ties in the top-k.
    flags = ["--total-steps", 12, "--train-warmup-steps", exact_updates, "--sync-steps", sync_every, "--adam-eps", 1e-2]
    job.run(*layout(stages, replicas, "cocktail_sgd"), *flags, env=env).ok()

    at_syncs = slice(sync_every - 1, None, sync_every)
    assert job.column("loss")[at_syncs] == pytest.approx(losses[at_syncs], abs=1e-4)
    actual = job.exported_model()
    differences = torch.cat(
        [(a - b).flatten() for a, b in zip(actual.parameters(), expected.parameters(), strict=True)]
    )
    assert differences.abs().max() < 1e-3 and differences.abs().mean() < 2e-6
    sent = job.column("dp_bytes")
    assert all(exact > 5 * max(sent[exact_updates:]) for exact in sent[:exact_updates])


def test_it_gives_the_same_result_on_every_run(job):
    flags = [*layout(2, 2, "cocktail_sgd"), "--total-steps", 8, "--quant-stochastic", "--shuffle", "true"]
    runs = [job.variant(name, *flags, "--random-method", "random_wo_replacement") for name in "ab"]
    for run in runs:
        run.run().ok()
    first, second = (stored_tensors(run.saved()[8]) for run in runs)
    assert runs[0].column("loss") == runs[1].column("loss")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "compression",
    [
        CompressionConfig(),
        CompressionConfig(4, 0.5, 0.4),
        CompressionConfig(1, 0.01, 1.0, 16, random_method="random_wo_replacement"),
        CompressionConfig(3, 1.0, 0.3, quant_stochastic=True, random_method="random_w_replacement"),
        CompressionConfig(32, 0.3, 0.5),
    ],
    ids=str,
)
def test_a_sync_keeps_the_invariant_and_the_global_weights_identical(compression):
    def replica(rendezvous):
        # The second chunk has fewer weights than there are aggregators.
        chunks = [Chunk(f"c{n}", [Weight(f"w{n}", nn.Parameter(torch.empty(n)), decays=False)]) for n in (5003, 2)]
        weights = FlatWeights(chunks)
        for chunk in chunks:
            chunk.allocate()
            chunk.master.zero_()
        weights.start_training(Pools.unbounded(CPU), torch.float32)
        groups = Groups(Group.alone("pipeline"), build_group(rendezvous, "data", range(3)), Group.alone("tied"))
        mode = data_parallel_for(weights, groups, "cocktail_sgd", OptimizerConfig(lr=0), False, 0, vars(compression))
        mode.prepare(0)
        outer = mode.scheduler.outer
        generator, history = torch.Generator().manual_seed(rendezvous.rank), []
        for chunk in chunks:
            chunk.master.normal_(generator=generator)
        for update in range(20):
            mode.finish_update(update, torch.zeros(()), 1).sync.result()
            errors = {segment: error.clone() for segment, (_, error) in mode.local.aggregator.error_feedback.items()}
            history.append(
                [
                    (local.clone(), outer.global_weights[segment].clone(), errors.get(segment, torch.empty(0)))
                    for segment, local in outer.local_weights.items()
                ]
            )
            if update == 10:
                mode._transactions.group = build_group(rendezvous, "rebuilt", range(3))
        mode.close()
        return history

    histories = on_ranks(3, replica)
    for chunk in range(2):
        states = [[history[update][chunk] for history in histories] for update in range(20)]
        totals = [
            torch.stack([x for x, _, _ in state]).mean(0) + torch.cat([e for _, _, e in state]) for state in states
        ]
        for state, total in zip(states, totals, strict=True):
            torch.testing.assert_close(total, totals[0], rtol=0, atol=1e-5)
            assert all(torch.equal(g, state[0][1]) for _, g, _ in state)
        assert (states[-1][0][1] - totals[0]).norm() < 0.9 * totals[0].norm(), "The global weights must approach it."
