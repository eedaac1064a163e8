"""Documents into one stream of tokens, which is then cut into sequences.

Text runs on across sequences. A sample (a prompt and answer, or a conversation) is never split, since an answer must
see its prompt: the rest of the sequence is padded instead, and a sample longer than a sequence is cut short.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from highball.common.errors import UsageError
from highball.data.chat import encode_chat
from highball.data.documents import Document
from highball.data.tokenizer import Tokenizer, Tokens

_GROUP_CHARACTERS = 1 << 20
_GROUPS_AHEAD = 2
_Encoded = tuple[Iterator[Tokens], Iterator[Tokens]]  # Of the texts, and of the prompts.


class Packed(NamedTuple):
    """A run of tokens, or (sequences, length) of them."""

    tokens: NDArray[Any]
    counted: NDArray[np.bool_]  # Whether predicting the token counts in the loss.


def joined(parts: Sequence[Packed]) -> Packed:
    return Packed(np.concatenate([part.tokens for part in parts]), np.concatenate([part.counted for part in parts]))


@dataclass
class DataStats:
    documents: int = 0
    tokens: int = 0
    counted: int = 0
    samples: int = 0
    cut_short: int = 0
    left_out: int = 0  # Samples in which no token counts.
    chats: int = 0
    first_length: int = 0
    fields: list[str] = field(default_factory=list)

    def refuse_if_useless(self, name: str, seq_length: int) -> None:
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
    """Groups that are large enough to keep the tokenizer's threads busy, and small enough to bound memory."""
    group, size = [], 0
    for document in documents:
        group.append(document)
        size += 64 + len(document.text) + len(document.prompt or "") + 512 * len(document.messages or ())
        if size >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


class Packer:
    def __init__(self, tokenizer: Tokenizer, seq_length: int, filled: int = 0) -> None:
        self.stats = DataStats(tokens=filled)
        self._tokenizer, self._length = tokenizer, seq_length
        self._end = np.array([tokenizer.end], np.int32)

    def pack(self, documents: Sequence[Document]) -> Packed:
        return self._join(documents, *self._encode(documents))

    def pack_all(self, groups: Iterable[Sequence[Document]]) -> Iterator[Packed]:
        """Like `pack` on each group, but the tokenizer works on the next ones while this thread reads and packs."""
        with ThreadPoolExecutor(_GROUPS_AHEAD) as pool:
            ahead: deque[tuple[Sequence[Document], Future[_Encoded]]] = deque()
            for group in itertools.chain(groups, [None]):
                if group is not None:
                    ahead.append((group, pool.submit(self._encode, group)))
                while len(ahead) > (0 if group is None else _GROUPS_AHEAD):
                    documents, encoded = ahead.popleft()
                    yield self._join(documents, *encoded.result())

    def _encode(self, documents: Sequence[Document]) -> _Encoded:
        prompts = [document.prompt for document in documents if document.prompt is not None]
        encode = self._tokenizer.encode_lazily
        return encode([document.text for document in documents]), encode(prompts) if prompts else iter(())

    def _join(self, documents: Sequence[Document], texts: Iterator[Tokens], prompts: Iterator[Tokens]) -> Packed:
        runs: list[Tokens] = [self._end[:0]]
        uncounted: list[tuple[int, NDArray[np.bool_]]] = []
        stats, start = self.stats, self.stats.tokens
        for document, text in zip(documents, texts, strict=True):
            if document.fields not in stats.fields:
                stats.fields.append(document.fields)
            if document.messages is None and document.prompt is None:
                runs += [text] if document.continues else [text, self._end]
                stats.tokens += len(text) + (not document.continues)
            elif sample := self._sample(document, text, prompts):
                uncounted.append((stats.tokens - start, sample.counted))
                runs.append(sample.tokens)
                stats.tokens += len(sample.tokens)
            stats.documents += not document.continues
            stats.first_length = stats.first_length or stats.tokens
        counted = np.ones(stats.tokens - start, np.bool_)
        for offset, mask in uncounted:
            counted[offset : offset + len(mask)] = mask
        stats.counted += int(counted.sum())
        return Packed(np.concatenate(runs), counted)

    def finish(self) -> Packed:
        """Pad the last sequence of samples. The last, partial sequence of plain text is left unused."""
        padding = self._padding(-self.stats.tokens % self._length if self.stats.samples else 0)
        self.stats.tokens += len(padding.tokens)
        return padding

    def _sample(self, document: Document, answer: Tokens, prompts: Iterator[Tokens]) -> Packed | None:
        """The sample, behind any padding that it needs; None if no token of it counts."""
        if document.messages is not None:
            self.stats.chats += 1
            tokens, counted = encode_chat(self._tokenizer, document, self._length)
            if self._tokenizer.end not in tokens[-2:]:
                tokens = np.append(tokens, self._end)
                counted = np.append(counted, counted[-2:].any())
        else:
            prompt = np.concatenate([np.array(self._tokenizer.start, np.int32), next(prompts)])
            tokens = np.concatenate([prompt, answer, self._end])
            counted = (np.arange(len(tokens)) >= len(prompt)) & (len(answer) > 0)
        counted[0] = False  # It would be predicted from another document.
        self.stats.samples += 1
        self.stats.cut_short += len(tokens) > self._length
        sample = Packed(tokens[: self._length], counted[: self._length])
        if not sample.counted.any():
            self.stats.left_out += 1
            return None
        room = -self.stats.tokens % self._length
        return joined([self._padding(room), sample]) if len(sample.tokens) > room else sample

    def _padding(self, count: int) -> Packed:
        return Packed(self._end.repeat(count), np.zeros(count, np.bool_))
