"""Sees an evaluation through. Sites do the work where they can, and the host computes whatever they leave."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from highball.common.background import JobThread
from highball.sites.host.evaluation import Evaluation
from highball.sites.host.evaluator import BlockwiseEvaluator
from highball.sites.host.global_model import GlobalModel
from highball.sites.host.members import Members
from highball.sites.host.scoring import Scoring
from highball.sites.host.setup import OpenRun
from highball.training.reference import ScoringProgress

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.02
_SECONDS_BETWEEN_TABLES = 120.0  # A host that stops while pairs are scored loses at most this much of that work.


class EvaluationRunner:
    def __init__(self, run: OpenRun, members: Members) -> None:
        self._run = run
        self._members = members
        self._thread = JobThread("evaluation")

    async def evaluate(self, evaluation: Evaluation, model: GlobalModel) -> None:
        """Wait until all held-out sequences have a result, and all prompts an answer."""
        held_out = self._run.data.evaluation
        assert held_out is not None
        evaluator = BlockwiseEvaluator(self._run, model)
        has_helped = False
        try:
            while not evaluation.is_complete:
                if not self._needs_the_host(evaluation):
                    await asyncio.sleep(_POLL_SECONDS)
                    continue
                if not has_helped:
                    has_helped = True
                    log.info("No site is evaluating, so the host does that, a block at a time.")
                if not evaluation.left and evaluation.unanswered:
                    answer = partial(evaluator.answers, evaluation.unanswered)
                    if (answers := await self._compute(answer, lambda: evaluation.unanswered)) is not None:
                        evaluation.add_answers(answers)
                    continue
                numbers = evaluation.left.first(evaluator.sequences_in_a_pass)
                add_up = partial(evaluator.sums, held_out.rows(numbers.members()))
                if (sums := await self._compute(add_up, lambda: evaluation.left)) is not None:
                    loss_sum, *metric_sums = sums
                    evaluation.add(numbers, loss_sum, metric_sums)
        finally:
            evaluator.abandon()

    async def score(self, scoring: Scoring, model: GlobalModel, store: Callable[[], Awaitable[None]]) -> None:
        """Wait until all pairs have a result. `store` is called now and then, to keep those so far."""
        evaluator = BlockwiseEvaluator(self._run, model)
        progress = ScoringProgress(len(scoring.pairs))
        stored_at = time.monotonic()
        try:
            while scoring.left:
                await asyncio.sleep(_POLL_SECONDS)
                if scoring.left and self._needs_the_host(scoring):
                    numbers = scoring.left.first(evaluator.sequences_in_a_pass)
                    score = partial(evaluator.log_probs, scoring.pairs.read(numbers.members()))
                    if (log_probs := await self._compute(score, lambda: scoring.left)) is not None:
                        scoring.add_scores(numbers, log_probs)
                progress.show(len(scoring.pairs) - scoring.left.size)
                if time.monotonic() > stored_at + _SECONDS_BETWEEN_TABLES:
                    await store()
                    stored_at = time.monotonic()
        finally:
            evaluator.abandon()

    def _needs_the_host(self, evaluation: Evaluation) -> bool:
        return evaluation.needs_the_host(self._members.sites.values(), time.monotonic())

    async def _compute(self, job: Callable[[], T], is_needed: Callable[[], object]) -> T | None:
        """Run a job on the host. Returns None if the sites have been quicker after all."""
        result = self._thread.submit(job)
        while is_needed() and not result.done():
            await asyncio.sleep(_POLL_SECONDS)
        return result.result() if is_needed() else None
