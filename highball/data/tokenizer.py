"""One small interface to Hugging Face tokenizers and to the built-in byte tokenizer."""

import array
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from highball.common.digests import digest_of_json
from highball.common.errors import UsageError, first_line
from highball.modules.architecture import refuse_missing_folder

BYTES = "bytes"
# A tokenizer needs about 150 bytes of memory for each character, so longer texts are encoded in pieces.
_LONG_TEXT_CHARACTERS = 1 << 20
_PIECE_CHARACTERS = 1 << 16
Tokens = NDArray[np.int32]


class Tokenizer:
    """Wraps the Hugging Face tokenizer `hf`.

    `end` is the id of the EOS token. `start` holds the id of the BOS token if the tokenizer adds one, and is otherwise
    empty. The encoding methods add neither.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.hf: Any = _byte_tokenizer() if name == BYTES else _load(name)
        if self.hf.eos_token_id is None:
            raise UsageError(f"The tokenizer {name} has no end token (eos_token). Give --tokenizer-name one that has.")
        self.end: int = self.hf.eos_token_id
        self.added_tokens: tuple[str, ...] = tuple(self.hf.get_added_vocab())
        self.own_template = self.hf.chat_template
        self._backend = getattr(self.hf, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        starts_with_bos = self.hf.bos_token_id is not None and self.hf("a").input_ids[:1] == [self.hf.bos_token_id]
        self.start: list[int] = [self.hf.bos_token_id] if starts_with_bos else []

    @cached_property
    def size(self) -> int:
        return int(max(self.hf.get_vocab().values())) + 1

    @cached_property
    def vocabulary_digest(self) -> str:
        """A digest of the vocabulary alone. Unlike `digest`, it does not depend on the versions of the libraries."""
        return digest_of_json(sorted(self.hf.get_vocab().items()))

    @cached_property
    def digest(self) -> str:
        """A digest of everything that decides the tokens, for use as a cache key."""
        rules = self._backend.to_str() if self._backend is not None else self.vocabulary_digest
        return digest_of_json([rules, self.end, self.start, self.own_template])

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return list(self.encode_lazily(texts))

    def encode_lazily(self, texts: Sequence[str]) -> Iterator[Tokens]:
        """Encode texts in two phases, so that the first can run on a background thread.

        The call itself does the work that releases the GIL. Iterating over the result does the rest, which needs the
        GIL.
        """
        if self.name == BYTES:
            return (np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts)
        if any(len(text) > _LONG_TEXT_CHARACTERS for text in texts):
            short = self.encode_lazily([text for text in texts if len(text) <= _LONG_TEXT_CHARACTERS])
            return (self._encode_long(text) if len(text) > _LONG_TEXT_CHARACTERS else next(short) for text in texts)
        if self._backend is None:
            return (np.array(self.hf.encode(text, add_special_tokens=False), np.int32) for text in texts)
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return (np.frombuffer(array.array("i", found.ids), np.int32) for found in encodings)

    def _encode_long(self, text: str) -> Tokens:
        pieces = _pieces_of(text)
        encoded: list[Tokens] = []
        while batch := list(itertools.islice(pieces, _LONG_TEXT_CHARACTERS // _PIECE_CHARACTERS)):
            encoded += self.encode(batch)
        return np.concatenate(encoded)

    def encode_with_ends(self, text: str) -> tuple[Tokens, NDArray[np.int64]]:
        """Return the tokens, and the offset of the character that follows each one."""
        if self._backend is None:
            raise UsageError(f"The tokenizer {self.name} has no tokenizer.json, which chat data needs.")
        found = self._backend.encode(text, add_special_tokens=False)
        return np.array(found.ids, np.int32), np.array([end for _, end in found.offsets], np.int64)

    def decode(self, tokens: Any) -> str:
        return str(self.hf.decode([int(token) for token in tokens]))


def _pieces_of(text: str) -> Iterator[str]:
    """Split a text before single spaces. Tokenizers split there anyway, so no token changes."""
    lone_space = re.compile(r"(?<=\w) (?=\w)")
    start = 0
    while start < len(text):
        found = lone_space.search(text, start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS)
        stop = found.start() if found else start + 2 * _PIECE_CHARACTERS
        yield text[start:stop]
        start = stop


def _load(name: str) -> Any:
    refuse_missing_folder("--tokenizer-name", name)
    advice = "Give --tokenizer-name a Hub id, a folder with a tokenizer, or `bytes`."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub client and each tokenizer raise their own error types.
        raise UsageError(f"Cannot load a tokenizer from {name}: {first_line(error)} {advice}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # A folder with only a config gives an empty one.
        raise UsageError(f"{name} has no tokenizer files. {advice}")
    return tokenizer


def _byte_tokenizer() -> Any:
    """Build the byte tokenizer as byte-level BPE without merges, so that transformers can load it after an export."""
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    # Printable bytes stand for themselves; the others take the characters above 255, in order.
    substitutes = iter(sorted(character for character in alphabet if ord(character) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", split_special_tokens=True)
