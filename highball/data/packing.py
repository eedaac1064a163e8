"""Tokenizes documents and packs them into one stream of tokens, which is later cut into sequences.

Plain text continues across sequences. A sample (a prompt and its answer, or a conversation) is never split, since an
answer must see its prompt. Instead the rest of the sequence is padded, and a sample that is longer than a sequence is
truncated.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from highball.common.background import JobThread
from highball.common.errors import UsageError
from highball.data.chat import encode_chat
from highball.data.documents import Document
from highball.data.tokenizer import Tokenizer, Tokens

_GROUP_CHARACTERS = 1 << 20
_GROUPS_AHEAD = 2
_Encoded = tuple[Iterator[Tokens], Iterator[Tokens]]  # The tokens of the texts, and those of the prompts.


class Packed(NamedTuple):
    """Token ids and their loss mask. Both have the shape (tokens,), or both have (sequences, seq_length)."""

    tokens: NDArray[Any]
    counted: NDArray[np.bool_]  # The loss mask: whether predicting this token counts in the loss.


def joined(parts: Sequence[Packed]) -> Packed:
    return Packed(np.concatenate([part.tokens for part in parts]), np.concatenate([part.counted for part in parts]))


@dataclass
class DataStats:
    """Counts that describe tokenized data. The token cache stores them under these field names."""

    documents: int = 0
    tokens: int = 0  # Including padding.
    counted: int = 0  # Tokens that count in the loss.
    samples: int = 0  # Documents that are a prompt and its answer, or a conversation.
    cut_short: int = 0  # Samples that were truncated to one sequence.
    left_out: int = 0  # Samples that were dropped because none of their tokens counts in the loss.
    chats: int = 0  # Samples that are conversations.
    first_length: int = 0  # The number of tokens in the first document.
    fields: list[str] = field(default_factory=list)  # The fields of the rows that were used.

    def check_trainable(self, name: str, seq_length: int) -> None:
        if self.samples and not self.counted:
            raise UsageError(
                f"No token of {name} counts in the loss: all its {self.samples:,} samples have no answer, or a prompt "
                f"that fills --seq-length {seq_length}. Raise --seq-length, or check the data."
            )
        if self.tokens < seq_length:
            raise UsageError(
                f"{name} has {self.tokens:,} tokens, fewer than one sequence of --seq-length {seq_length}. "
                "Add data, or lower --seq-length."
            )


def grouped(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Batch documents into groups that keep the tokenizer's threads busy, yet bound the memory used."""
    group = []
    size = 0
    for document in documents:
        group.append(document)
        size += 64 + len(document.text) + len(document.prompt or "") + 512 * len(document.messages or ())
        if size >= _GROUP_CHARACTERS:
            yield group
            group = []
            size = 0
    if group:
        yield group


class Packer:
    """Packs successive groups of documents. `filled` is the number of tokens that are already in the stream."""

    def __init__(self, tokenizer: Tokenizer, seq_length: int, filled: int = 0) -> None:
        self.stats = DataStats(tokens=filled)
        self._tokenizer = tokenizer
        self._seq_length = seq_length
        self._end = np.array([tokenizer.end], np.int32)

    def pack(self, documents: Sequence[Document]) -> Packed:
        return self._concatenate(documents, *self._encode(documents))

    def pack_all(self, groups: Iterable[Sequence[Document]]) -> Iterator[Packed]:
        """Pack each group like `pack`, while background threads tokenize the groups that follow it."""
        workers = [JobThread("tokenizer") for _ in range(_GROUPS_AHEAD)]
        pending: deque[tuple[Sequence[Document], Future[_Encoded]]] = deque()

        def pack_oldest() -> Packed:
            documents, encoded = pending.popleft()
            return self._concatenate(documents, *encoded.result())

        try:
            for group, worker in zip(groups, itertools.cycle(workers)):
                pending.append((group, worker.submit(partial(self._encode, group))))
                if len(pending) > _GROUPS_AHEAD:
                    yield pack_oldest()
            while pending:
                yield pack_oldest()
        finally:
            for worker in workers:
                worker.close()
            # After an error, the process must not exit while a thread is inside the tokenizer's native code.
            wait([encoded for _, encoded in pending])

    def _encode(self, documents: Sequence[Document]) -> _Encoded:
        prompts = [document.prompt for document in documents if document.prompt is not None]
        encode = self._tokenizer.encode_lazily
        encoded_texts = encode([document.text for document in documents])
        encoded_prompts = encode(prompts) if prompts else iter(())
        return encoded_texts, encoded_prompts

    def _concatenate(self, documents: Sequence[Document], texts: Iterator[Tokens], prompts: Iterator[Tokens]) -> Packed:
        runs: list[Tokens] = [self._end[:0]]
        sample_masks: list[tuple[int, NDArray[np.bool_]]] = []
        stats = self.stats
        start = self.stats.tokens
        for document, text in zip(documents, texts, strict=True):
            if document.fields not in stats.fields:
                stats.fields.append(document.fields)
            if document.messages is None and document.prompt is None:
                runs += [text] if document.continues else [text, self._end]
                stats.tokens += len(text) + (not document.continues)
            elif sample := self._pack_sample(document, text, prompts):
                sample_masks.append((stats.tokens - start, sample.counted))
                runs.append(sample.tokens)
                stats.tokens += len(sample.tokens)
            stats.documents += not document.continues
            stats.first_length = stats.first_length or stats.tokens
        counted = np.ones(stats.tokens - start, np.bool_)
        for offset, mask in sample_masks:
            counted[offset : offset + len(mask)] = mask
        stats.counted += int(counted.sum())
        return Packed(np.concatenate(runs), counted)

    def finish(self) -> Packed:
        """Pad the last sequence of samples. The last, partial sequence of plain text is left unused."""
        padding = self._padding(-self.stats.tokens % self._seq_length if self.stats.samples else 0)
        self.stats.tokens += len(padding.tokens)
        return padding

    def _pack_sample(self, document: Document, answer: Tokens, prompts: Iterator[Tokens]) -> Packed | None:
        """Return the sample, preceded by padding if it does not fit in the current sequence.

        The result is None if none of its tokens counts in the loss.
        """
        if document.messages is not None:
            self.stats.chats += 1
            tokens, counted = encode_chat(self._tokenizer, document, self._seq_length)
            if self._tokenizer.end not in tokens[-2:]:
                tokens = np.append(tokens, self._end)
                counted = np.append(counted, counted[-2:].any())
        else:
            prompt = np.concatenate([np.array(self._tokenizer.start, np.int32), next(prompts)])
            tokens = np.concatenate([prompt, answer, self._end])
            counted = (np.arange(len(tokens)) >= len(prompt)) & (len(answer) > 0)
        counted[0] = False  # It would be predicted from another document.
        self.stats.samples += 1
        self.stats.cut_short += len(tokens) > self._seq_length
        sample = Packed(tokens[: self._seq_length], counted[: self._seq_length])
        if not sample.counted.any():
            self.stats.left_out += 1
            return None
        room = -self.stats.tokens % self._seq_length
        return joined([self._padding(room), sample]) if len(sample.tokens) > room else sample

    def _padding(self, count: int) -> Packed:
        return Packed(self._end.repeat(count), np.zeros(count, np.bool_))
