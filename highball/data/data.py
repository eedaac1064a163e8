"""Opening a run's training and evaluation data, and keeping the two apart."""

import dataclasses
import filecmp
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from highball.common import digests
from highball.common.errors import UsageError
from highball.common.text import counted
from highball.data.config import DataConfig
from highball.data.hub import hub_splits
from highball.data.locate import Hub, Local, locate
from highball.data.mixture import Mixture
from highball.data.packing import DataStats, Packed
from highball.data.readers import format_of
from highball.data.source import LocalSource, Source, held_out_rows
from highball.data.stream import StreamSource
from highball.data.token_cache import tokenized
from highball.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_HELD_OUT_EVERY, _HELD_OUT_SPAN = 20, 20_000  # Of a stream's first documents.
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")


@dataclass(frozen=True)
class Data:
    train: Mixture
    evaluation: Packed | None
    evaluated: list[Source]

    def trained_on(self, source: Source) -> "Data":
        return dataclasses.replace(self, train=Mixture([source], [1]))

    def trained_after(self, before: Mapping[str, float]) -> dict[str, float]:
        """By content, the token up to which this run and those before it train."""
        trained = dict(before)
        for whole, _, stop in (source.extent for source in self.train.sources):
            trained[whole] = max(stop, trained.get(whole, 0))
        return trained

    def warn_if_trained_on(self, trained: Mapping[str, float]) -> None:
        for source in self.evaluated:
            if source.extent[1] < trained.get(source.extent[0], 0):
                log.warning("The checkpoint was trained on data of %s that is now evaluated.", source.name)

    def digests(self) -> dict[str, object]:
        evaluation = self.evaluation and digests.digest(*self.evaluation)
        return {
            "the tokens of --task-name": [source.digest for source in self.train.sources],
            "the weights of --task-name": [float(weight) for weight in self.train.weights],
            "the tokens of --evaluation-data": evaluation,
        }


@dataclass(frozen=True)
class Preview:
    weight: float
    streamed: bool
    stats: DataStats
    digest: str
    first_sample: Packed


def _same_files(file: str, others: Sequence[str]) -> bool:
    """Whether one of the others is this file, or a copy of it."""
    return any(os.path.samefile(file, other) or filecmp.cmp(file, other, shallow=False) for other in others)


class DataOpener:
    """`patience` is the seconds for which a stream's failed reads are tried again."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, cache: Path, patience: float) -> None:
        self._config, self._tokenizer, self._cache, self._patience = config, tokenizer, cache, patience
        self._looked_up: dict[tuple[str | None, ...], dict[str, list[str]]] = {}

    def open(self, batch_size: int) -> Data:
        config = self._config
        wanted = locate("--task-name", config.task_name) if config.task_name else []
        held = locate("--evaluation-data", config.evaluation_data) if config.evaluation_data else []
        held = [self._validation_of(entry, wanted) for entry in held]
        wanted = [self._without(entry, held) for entry in wanted]
        train = [self._source(entry, held) for entry in wanted]
        evaluation = [self._kept_apart(self._source(entry), train) for entry in held]
        most = config.evaluation_num_batch * batch_size
        sequences = Mixture(evaluation, [entry.weight for entry in held]).first(most) if held else None
        for source in dict.fromkeys([*train, *evaluation]):
            if isinstance(source, LocalSource) and source.rows.start == 0:
                sizes = [counted(source.stats.documents, "document"), counted(source.stats.tokens, "token")]
                source.announce(self._tokenizer, config.seq_length, ", ".join(sizes))
        return Data(Mixture(train, [entry.weight for entry in wanted]), sequences, evaluation)

    def preview(self) -> list[Preview]:
        """Each training source, without asking that it fill a sequence."""
        previews = []
        for entry in locate("--task-name", str(self._config.task_name)):
            if isinstance(entry, Local):
                cached = tokenized(entry.name, entry.train, self._tokenizer, self._config, self._cache)
                stats, digest, tokens = cached.stats, cached.digest, cached.tokens[: self._config.seq_length]
                counts = np.ones(len(tokens), np.bool_) if cached.skipped is None else ~cached.skipped[: len(tokens)]
            else:
                source = self._source(entry)
                assert isinstance(source, StreamSource)
                stats, (tokens, counts) = source.beginning()
                digest = digests.digest(tokens, counts)
            length = min(stats.first_length, self._config.seq_length)
            previews.append(
                Preview(entry.weight, isinstance(entry, Hub), stats, digest, Packed(tokens[:length], counts[:length]))
            )
        return previews

    def _validation_of(self, entry: Local | Hub, wanted: list[Local | Hub]) -> Local | Hub:
        if isinstance(entry, Hub):
            splits = self._splits(entry)
            trains = any(
                isinstance(other, Hub) and (other.repository, other.config) == (entry.repository, entry.config)
                for other in wanted
            )
            usual = [*_VALIDATION_SPLITS, *([] if trains else ["test"])]
            split = entry.split or next((name for name in usual if name in splits), "train")
            log.info("Evaluation uses the split %s of %s.", split, entry.repository)
            return dataclasses.replace(entry, split=split)
        trains = any(isinstance(other, Local) and _same_files(entry.train[0], other.train) for other in wanted)
        for split, files in (("validation", entry.validation), ("test", () if trains else entry.test)):
            if files:
                log.info("Evaluation uses the %s files of %s.", split, entry.name)
                return Local(f"{entry.name} ({split})", entry.weight, files)
        return entry

    def _without(self, entry: Local | Hub, held: list[Local | Hub]) -> Local | Hub:
        """Take evaluation's files out of a training source that has others too."""
        for other in held:
            if isinstance(entry, Local) and isinstance(other, Local):
                rest = tuple(file for file in entry.train if not _same_files(file, other.train))
                if rest and len(rest) < len(entry.train):
                    log.info("%s is held out of training on %s.", other.name, entry.name)
                    entry = dataclasses.replace(entry, train=rest)
                elif not rest and len(other.train) > len(entry.train):
                    raise UsageError(
                        f"--evaluation-data {other.name} includes the training data {entry.name}. "
                        "Name the other files alone."
                    )
        return entry

    def _source(self, entry: Local | Hub, held: Sequence[Local | Hub] = ()) -> Source:
        if isinstance(entry, Local):
            cached = tokenized(entry.name, entry.train, self._tokenizer, self._config, self._cache)
            return LocalSource(entry.name, cached, self._config)
        urls = self._urls(entry)
        theirs = {url for other in held if isinstance(other, Hub) for url in self._urls(other)}
        if theirs & set(urls) and theirs.intersection(urls) != set(urls):
            log.info("Evaluation's files are held out of training on %s.", entry.name)
            urls = [url for url in urls if url not in theirs]
        elif theirs > set(urls):
            raise UsageError(f"--evaluation-data includes the training data {entry.name}. Name other files alone.")
        return StreamSource(entry.name, urls, self._tokenizer, self._config, self._patience)

    def _urls(self, entry: Hub) -> list[str]:
        splits, split = self._splits(entry), entry.split or "train"
        if split not in splits:
            raise UsageError(f"{entry.name} has no split {split!r}. Add one of its own: #{', #'.join(splits)}.")
        return splits[split]

    def _splits(self, entry: Hub) -> dict[str, list[str]]:
        key = (entry.repository, entry.config, entry.split if format_of(entry.split or "") else None)
        if key not in self._looked_up:
            self._looked_up[key] = hub_splits(entry)
        return self._looked_up[key]

    def _kept_apart(self, source: Source, train: list[Source]) -> Source:
        """If training has the same content, hold a fixed part of it out, in place in `train`, and return that."""
        held = source
        for index, trained in enumerate(train):
            if trained.digest == source.digest:
                train[index], held = self._split(trained)
        return held

    def _split(self, source: Source) -> tuple[Source, Source]:
        if isinstance(source, LocalSource):
            total = len(source.rows)
            if total < 2:
                raise UsageError(f"{source.name} has one sequence, so none can be held out for --evaluation-data.")
            kept = total - held_out_rows(total)
            log.info(
                "Evaluation uses the last %d of the %d sequences of %s, held out of training.",
                total - kept,
                total,
                source.name,
            )
            train, held = (
                LocalSource(source.name, source.cached, self._config, rows)
                for rows in (range(kept), range(kept, total))
            )
            return train, held

        def is_held(file: int, document: int) -> bool:
            return file == 0 and document < _HELD_OUT_SPAN and document % _HELD_OUT_EVERY == 0

        assert isinstance(source, StreamSource)
        log.info(
            "%s has no validation split. Evaluation uses every %dth of its first %d documents, held out of training.",
            *(source.name, _HELD_OUT_EVERY, _HELD_OUT_SPAN),
        )
        reading = (self._tokenizer, self._config, self._patience)
        return (
            StreamSource(source.name, source.urls, *reading, keep=lambda file, document: not is_held(file, document)),
            StreamSource(f"The held-out part of {source.name}", source.urls[:1], *reading, is_held, _HELD_OUT_SPAN),
        )
