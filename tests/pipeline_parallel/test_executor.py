import torch

from highball.comm.topology import build_group
from highball.optimizer.offload import Allocations
from highball.pipeline_parallel.executor import Objective
from tests.support.local import executor_for, load_part, micro_batches
from tests.support.ranks import on_ranks

OBJECTIVE = Objective(1e-2, 1, 1)


def test_memory_on_one_stage_does_not_grow_with_the_micro_batches(models):
    executor, peaks = executor_for(load_part(models())), []
    for count in (2, 12):
        with Allocations() as allocations:
            executor.train([micro_batches(count)], OBJECTIVE, lambda chunk: None)
        peaks.append(allocations.peak)
    assert peaks[1] < 1.02 * peaks[0]


def test_the_last_stage_keeps_no_logits_beyond_their_micro_batch(models):
    parts = [load_part(models(vocab_size=50_000), 2, index) for index in range(2)]

    def stage(rendezvous):
        executor = executor_for(parts[rendezvous.rank], build_group(rendezvous, "pipeline", range(2)))
        with Allocations() as allocations:
            executor.train([micro_batches(8)], OBJECTIVE, lambda chunk: None)
        return allocations.peak

    logits_bytes = 2 * 15 * 50_000 * 4
    assert logits_bytes < on_ranks(2, stage)[1] < 2 * logits_bytes


def test_each_chunk_is_announced_complete_while_backward_is_still_running(models):
    for family in ("gpt2", "llama", "h3"):
        part, seen = load_part(models(family)), []
        executor, chunks = executor_for(part), part.weights.chunks

        def on_ready(chunk, seen=seen, chunks=chunks):
            seen.append((chunk, [other.grad.clone() for other in chunks]))

        executor.train([micro_batches(2), micro_batches(3)], OBJECTIVE, on_ready)
        assert [chunk for chunk, _ in seen] == chunks[::-1]
        for chunk, gradients in seen:
            index = chunks.index(chunk)
            assert torch.equal(gradients[index], chunk.grad) and chunk.grad.any()
            if chunk.name in ("head", "block.2"):
                assert not torch.equal(gradients[0], chunks[0].grad), "Backward had already ended."
