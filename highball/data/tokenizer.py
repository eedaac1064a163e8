"""One small interface to Hugging Face tokenizers and to the built-in byte tokenizer."""

import array
import bisect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import tokenizers
from numpy.typing import NDArray
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from highball.common.decoding import decoded
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError, first_line, refuse_missing_folder
from highball.common.text import byte_size

BYTES = "bytes"
# A tokenizer needs about 150 bytes of memory for each character, so longer texts are encoded in pieces.
_LONG_TEXT_CHARACTERS = 1 << 20
_PIECE_CHARACTERS = 1 << 16
_MAX_TEMPLATE_FILE_BYTES = 16 << 20
_TEXT_FILES = ("tokenizer*.json", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja")
Tokens = NDArray[np.int32]


class Tokenizer:
    """Wraps the Hugging Face tokenizer `hf`.

    `end` is the id of the EOS token. `start` holds the id of the BOS token if the tokenizer adds one, and is otherwise
    empty. The encoding methods add neither. `chat_template` is the value of that flag. `revisions` has the revision of
    any Hub repository that is not to be read at its main branch.
    """

    def __init__(self, name: str, chat_template: str | None = None, revisions: Mapping[str, str] | None = None) -> None:
        revisions = revisions or {}
        self.name = name
        self.revision = revisions.get(name)
        self.hf: Any = _byte_tokenizer() if name == BYTES else _load(name, self.revision)
        if self.hf.eos_token_id is None:
            raise UsageError(f"The tokenizer {name} has no end token (eos_token). Give --tokenizer-name one that has.")
        self.end: int = self.hf.eos_token_id
        self.added_tokens: tuple[str, ...] = tuple(self.hf.get_added_vocab())
        if chat_template:
            self.hf.chat_template = _load_template(chat_template, revisions.get(chat_template))
        self.own_template = self.hf.chat_template
        # Whether a control token that a message quotes is plain text. Earlier versions of transformers lack this.
        self.sanitizes: bool = getattr(self.hf, "sanitize_control_tokens", False)
        self._backend: Any = getattr(self.hf, "backend_tokenizer", None)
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
        quoting = [self.hf.split_special_tokens, self.sanitizes, getattr(self.hf, "chat_control_tokens", None)]
        return digest_of_json([rules, self.end, self.start, self.own_template, quoting])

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

    def encode_located(self, texts: Sequence[str]) -> Iterator["LocatedTokens"]:
        """Like `encode_lazily`, for texts of which only a part counts in the loss."""
        if self._backend is None:
            return (_LocatedByPrefix(lambda part: self.encode([part])[0], text) for text in texts)
        if self._token_lengths is None:
            return map(_LocatedByOffsets, self._backend.encode_batch(texts, add_special_tokens=False))
        return map(self._locate_by_lengths, self.encode_lazily(texts), texts)

    @cached_property
    def _token_lengths(self) -> NDArray[np.int32] | None:
        """The bytes of text that each token stands for, or None unless the tokenizer passes on a text's bytes as is.

        These give the same places as the tokenizer's offsets, which take it longer to work out.
        """
        backend = self._backend
        if backend.normalizer is not None or not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            return None
        vocabulary = backend.get_vocab(with_added_tokens=False)
        lengths = np.zeros(self.size, np.int32)
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))
        for token, number in self.hf.get_added_vocab().items():
            lengths[number] = len(token.encode())
        probe = backend.encode("a  b c", add_special_tokens=False)  # It shows a space that is added or trimmed.
        places = itertools.pairwise([0, *itertools.accumulate(lengths[probe.ids].tolist())])
        return lengths if probe.offsets == list(places) else None

    def _locate_by_lengths(self, tokens: Tokens, text: str) -> "LocatedTokens":
        assert self._token_lengths is not None
        ends = self._token_lengths[tokens].cumsum()
        if len(ends) and ends[-1] == len(text.encode()):
            return _LocatedByBytes(tokens, text, ends)
        # The vocabulary lacks one of these bytes, or an added token has swallowed a space.
        return _LocatedByOffsets(self._backend.encode(text, add_special_tokens=False))

    def encode_quoting(self, text: str) -> "LocatedTokens":
        """Encode a chat in which `ChatTemplate` has marked quoted control tokens. Those become plain text."""

        def encode(part: str) -> Tokens:
            found = self.hf(part, add_special_tokens=False, sanitize_control_tokens=True)
            return np.array(found.input_ids, np.int32)

        try:
            return _LocatedByPrefix(encode, text)
        except ValueError as error:
            raise UsageError(f"a message quotes a control token. {first_line(error)}. Remove it.") from None

    def decode(self, tokens: Any) -> str:
        return str(self.hf.decode([int(token) for token in tokens], clean_up_tokenization_spaces=False))


class LocatedTokens(Protocol):
    tokens: Tokens

    def covering(self, start: int, stop: int) -> slice:
        """Return the tokens that hold any of the characters from `start` to `stop`."""


@dataclass
class _LocatedByBytes:
    tokens: Tokens
    text: str
    ends: NDArray[np.int64]  # The bytes of the text up to the end of each token.

    def covering(self, start: int, stop: int) -> slice:
        bytes_before = len(self.text[:start].encode())
        bytes_through = len(self.text[:stop].encode())
        first = int(self.ends.searchsorted(bytes_before, "right"))
        last = int(self.ends.searchsorted(bytes_through)) + 1 if bytes_through else 0
        return slice(first, max(first, last))


class _LocatedByOffsets:
    def __init__(self, encoding: Any) -> None:
        self.tokens = np.frombuffer(array.array("i", encoding.ids), np.int32)
        self._characters = encoding.token_to_chars

    def covering(self, start: int, stop: int) -> slice:
        indices = range(len(self.tokens))
        first = bisect.bisect_right(indices, start, key=lambda index: self._characters(index)[1])
        # Offsets may leave out a token's spaces, so a token belongs to the range if it begins or ends within it.
        last = bisect.bisect_left(indices, (stop, stop + 1), first, key=self._characters)
        return slice(first, last)


class _LocatedByPrefix:
    """For an encoding that gives no offsets."""

    def __init__(self, encode: Callable[[str], Tokens], text: str) -> None:
        self.tokens = encode(text)
        self._encode = encode
        self._text = text

    def covering(self, start: int, stop: int) -> slice:
        before = self._encode(self._text[:start])
        through = self._encode(self._text[:stop])
        shared = min(len(before), len(self.tokens))
        differing = np.flatnonzero(before[:shared] != self.tokens[:shared])
        return slice(int(differing[0]) if len(differing) else shared, len(through))


def _pieces_of(text: str) -> Iterator[str]:
    """Split a text before single spaces. Tokenizers split there anyway, so no token changes."""
    lone_space = re.compile(r"(?<=\w) (?=\w)")
    start = 0
    while start < len(text):
        found = lone_space.search(text, start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS)
        stop = found.start() if found else start + 2 * _PIECE_CHARACTERS
        yield text[start:stop]
        start = stop


def _load_template(name: str, revision: str | None) -> Any:
    """Read a Jinja file, the template in a JSON file such as tokenizer_config.json, or a model's template."""
    path = Path(name).expanduser()
    if path.is_file():
        if path.stat().st_size > _MAX_TEMPLATE_FILE_BYTES:
            raise UsageError(f"--chat-template {name} is larger than {byte_size(_MAX_TEMPLATE_FILE_BYTES)}.")
        try:
            text = decoded(path.read_bytes(), f"--chat-template {name}")
            template = json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"Cannot read a template from --chat-template {name}: {first_line(error)}") from None
    elif path.suffix.lower() in (".jinja", ".j2", ".jinja2", ".json", ".txt"):
        raise UsageError(f"--chat-template is {name}, but there is no such file.")
    else:
        wanted = "a Jinja file, or a model that has a template"
        template = _load(name, revision, "--chat-template", wanted).chat_template
    if isinstance(template, list):  # Named templates, as tokenizer_config.json lists them.
        template = {entry["name"]: entry["template"] for entry in template}
    if not template or "messages" not in str(template):
        raise UsageError(f"--chat-template {name} holds no chat template.")
    return template


def _load(
    name: str,
    revision: str | None,
    flag: str = "--tokenizer-name",
    wanted: str = "a Hub id, a folder with a tokenizer, or `bytes`",
) -> Any:
    refuse_missing_folder(flag, name)
    _check_encodings(Path(name))
    advice = f"Give {flag} {wanted}."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # The Hub client and each tokenizer raise their own error types.
        raise UsageError(f"Cannot load a tokenizer from {name}: {first_line(error)} {advice}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # A folder with only a config gives an empty one.
        raise UsageError(f"{name} has no tokenizer files. {advice}")
    return tokenizer


def _check_encodings(folder: Path) -> None:
    """Refuse a tokenizer's file that is not plain UTF-8, which is all that transformers reads.

    Its errors name no file, and it takes a template's byte-order mark for a part of every conversation.
    """
    for path in (path for pattern in _TEXT_FILES for path in folder.glob(pattern)):
        try:
            data = path.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        if json.detect_encoding(data) != "utf-8":
            raise UsageError(
                f"{path}, line 1: the file is UTF-16 or has a byte-order mark, and transformers reads neither. "
                "Save it as UTF-8 without a byte-order mark."
            )
        decoded(data, str(path))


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
