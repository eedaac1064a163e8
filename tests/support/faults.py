"""Ways to break a job from inside. Bind the arguments with `functools.partial`, and pass the result as `fault`."""

import itertools
import json
import os
import signal
import time

import torch

from highball.comm.membership.membership import Membership
from highball.comm.transport.group import Group, gathered
from highball.common.digests import checksum
from highball.common.errors import NetworkError
from highball.data_parallel.data_parallel import DataParallel
from highball.data_parallel.gradient.allreduce import ElasticAllReduce
from highball.data_parallel.outer import peer_aggregator
from highball.data_parallel.outer.outer_sync import OuterSync
from highball.data_parallel.outer.vectors import master_weights
from highball.optimizer.step import OptimizerStep
from highball.pipeline_parallel.executor import Executor
from highball.training.elastic.state_transfer import JoiningReplica
from highball.training.trainer import Trainer


def _before_update(action, rank, updates):
    original = Trainer.update

    def update(trainer):
        if trainer.config.layout.rank == rank and trainer.progress.update in updates:
            action(trainer)
        original(trainer)

    Trainer.update = update


def crash(rank, update):
    def fail(trainer):
        raise ZeroDivisionError("the first cause")

    _before_update(fail, rank, [update])


def send_signal(rank, update, number):
    def send(trainer):
        os.kill(os.getpid(), number)
        time.sleep(1.5)  # Every rank hears of it during this update.

    _before_update(send, rank, [update])


def overflow(rank, updates):
    """One of the rank's gradients becomes infinite, as in fp16."""

    def poison(trainer):
        def once(gradient):
            hook.remove()
            return gradient * torch.inf

        hook = next(trainer.state.model.stage.blocks[0].parameters()).register_hook(once)

    _before_update(poison, rank, updates)


def nan_weights(rank, update):
    def poison(trainer):
        trainer.checkpointer._saver.wait()
        trainer.state.model.weights.chunks[-1].master.fill_(torch.nan)
        trainer.state.model.weights.publish()

    _before_update(poison, rank, [update])


def repeat_a_block():
    """GPT-2's first block runs again in the place of its last."""
    from transformers import GPT2Model

    original = GPT2Model.__init__

    def init(model, config):
        original(model, config)
        model.h[2] = model.h[0]

    GPT2Model.__init__ = init


def assert_tensor_ranks_agree():

    original = OptimizerStep.step

    def step(updater, update, loss, measured, replicas):
        unsharded = [shard.master for shard in measured if not shard.chunk.tensor_sharded]
        for tensor in (loss.view(1), *unsharded):
            assert torch.equal(*gathered(tensor, updater._groups.tensor))
        return original(updater, update, loss, measured, replicas)

    OptimizerStep.step = step


def slow_replica(replica, seconds):
    original = Executor.train

    def train(executor, *arguments):
        time.sleep(seconds[executor._groups.data.index == replica])
        return original(executor, *arguments)

    Executor.train = train


def note_global_models(path, pause=0.0, *others):
    """After every transaction, each rank appends a checksum of its global model to a file. Updates are slowed too."""
    original = Trainer.update

    def update(trainer):
        time.sleep(pause)
        original(trainer)
        scheduler = trainer.data_parallel.scheduler
        shared = scheduler.outer.global_weights if scheduler else master_weights(trainer.state.model.weights.chunks)
        sums = {segment.name: checksum(vector.numpy().data) for segment, vector in shared.items()}
        commit = trainer.coordinator._commits.latest
        rank = trainer.config.layout.rank
        row = [rank, time.time(), trainer.progress.update, commit.applied, commit.quorum.members, sums]
        with open(path, "a") as file:
            file.write(json.dumps(row) + "\n")

    Trainer.update = update
    for other in others:
        other()


def easy_batch(replica, update):
    """That replica's gradient all but vanishes, as it does on text that the model knows by heart."""

    def shrink_once(trainer):
        original = ElasticAllReduce.reduce

        def reduce(gradient_sync, *arguments):
            ElasticAllReduce.reduce = original
            for chunk in gradient_sync._weights.chunks:
                chunk.grad.mul_(1e-5)
            return original(gradient_sync, *arguments)

        ElasticAllReduce.reduce = reduce

    _before_update(shrink_once, replica, [update])


def end_slowly_under_a_joining_replica(update):
    """Replica 0 waits for a joining replica before that update, and is slow to end the run. The other lags behind."""

    def wait(trainer):
        membership = trainer.coordinator._membership
        membership.wait_for(lambda: membership.view.in_role("joining"), "a joining replica")

    def dawdling(original):
        return lambda *arguments: (time.sleep(2), original(*arguments))[1]

    _before_update(wait, 0, [update])
    DataParallel.finish = dawdling(DataParallel.finish)
    JoiningReplica._follow = dawdling(JoiningReplica._follow)


def find_a_new_store_late(marker):
    """A member that has lost the store stays away until `marker` exists. Each replica makes it once it has loaded."""
    connect, describe_run = Membership._connect, Membership.describe_run

    def connect_late(membership):
        if membership.quorum and not marker.exists():
            raise NetworkError("The store is out of reach.")
        connect(membership)

    def describe_and_mark(membership, *arguments, **options):
        describe_run(membership, *arguments, **options)
        marker.touch()

    Membership._connect = connect_late
    Membership.describe_run = describe_and_mark


def hang_while_joining():
    JoiningReplica._follow = lambda replica: time.sleep(600)


def slow_dry_run(seconds):
    original = Executor.dry_run
    Executor.dry_run = lambda *arguments: (time.sleep(seconds), original(*arguments))


def misbehave(rank, update, how):
    def spoil(trainer):
        scheduler = trainer.data_parallel.scheduler
        if how == "length":
            original = peer_aggregator._Messages.new
            peer_aggregator._Messages.new = lambda *given: original(*given).index_fill_(0, torch.tensor([9]), 7)
        elif scheduler is None:
            hook = next(trainer.state.model.stage.blocks[0].parameters()).register_hook
            handle = hook(lambda gradient: handle.remove() or gradient * float(how))
        else:
            scheduler._wait()
            optimizer = trainer.data_parallel.optimizer.sharded_optimizer
            original_step = optimizer.step

            def step(*arguments):
                original_step(*arguments)
                trainer.state.model.weights.chunks[1].master.add_(float(how))
                del optimizer.step

            optimizer.step = step

    _before_update(spoil, rank, [update])


def die_in_a_vote(rank, number):
    """The rank's vote reaches only its first peer, so that one commits and the others cannot."""
    original, count = Group.exchange, itertools.count()

    def exchange(group, outgoing, incoming):
        if group.name == "votes" and outgoing and group.ranks[group.index] == rank and next(count) == number:
            time.sleep(0.2)
            original(group, dict(list(outgoing.items())[:1]), {}).wait()
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(group, outgoing, incoming)

    Group.exchange = exchange


def die_before_update(rank, update):
    _before_update(lambda trainer: os.kill(os.getpid(), signal.SIGKILL), rank, [update])


def die_before_the_closing_average(rank):
    original = peer_aggregator.PeerAggregator.final_average

    def final_average(aggregator, *arguments):
        group = aggregator._transactions.group
        if group.ranks[group.index] == rank:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(aggregator, *arguments)

    peer_aggregator.PeerAggregator.final_average = final_average


def reverse_updates(rank):
    original = OuterSync.take_snapshot

    def begin(trainer):
        def take_snapshot(outer, segments):
            return {s: 2 * outer.global_weights[s] - values for s, values in original(outer, segments).items()}

        OuterSync.take_snapshot = take_snapshot

    _before_update(begin, rank, [0])
