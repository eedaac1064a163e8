"""Tokenizes a conversation with the tokenizer's chat template, so that the loss covers only the assistant's turns."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from highball.common.errors import UsageError, first_line
from highball.data.documents import Document
from highball.data.tokenizer import Tokenizer, Tokens

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MAX_TOKEN_CHARACTERS = 256
# Two private-use characters, which mark where an answer starts and ends in the rendered text.
_OPEN = "\U000f0000"
_CLOSE = "\U000f0001"


def encode_chat(tokenizer: Tokenizer, document: Document, seq_length: int) -> tuple[Tokens, NDArray[np.bool_]]:
    """Return the conversation's tokens and their loss mask, both of shape (tokens,)."""
    text = _render(tokenizer, document, document.messages or [])
    spans = _answer_spans(tokenizer, document, text)
    # A sample is truncated to one sequence anyway, and tokenizing a huge one would take gigabytes.
    max_characters = max(1 << 20, _MAX_TOKEN_CHARACTERS * seq_length)
    tokens, ends = tokenizer.encode_with_ends(text[:max_characters])
    loss_mask = np.zeros(len(tokens), np.bool_)
    for start, stop in spans:
        last_token = min(int(np.searchsorted(ends, stop)), len(ends) - 1)
        loss_mask |= (ends > start) & (ends <= ends[last_token])
    return tokens, loss_mask


def _render(tokenizer: Tokenizer, document: Document, turns: list[dict[str, Any]], prompt: bool = False) -> str:
    template = None if tokenizer.own_template else PLAIN_TEMPLATE
    try:
        text = tokenizer.hf.apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=prompt
        )
    except Exception as error:  # A template may raise anything.
        raise UsageError(
            f"{document.where}: the chat template refuses this conversation: {first_line(error)}"
        ) from None
    return str(text)


def _answer_spans(tokenizer: Tokenizer, document: Document, text: str) -> list[tuple[int, int]]:
    """Return the range of characters that each answer covers in `text`, the rendered conversation."""
    messages = document.messages or []
    answers = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and number >= document.prompt_turns
    ]

    # Render again with markers around each answer. This works if the template copies the answers unchanged.
    marked_messages = [_marked(message) if number in answers else message for number, message in enumerate(messages)]
    marked = _render(tokenizer, document, marked_messages)
    markers = re.finditer(f"[{_OPEN}{_CLOSE}]", marked)
    offsets = [marker.start() - markers_before for markers_before, marker in enumerate(markers)]
    has_tool_calls = any("tool_calls" in message for message in messages)
    if (
        not has_tool_calls
        and len(offsets) == 2 * len(answers)
        and marked.replace(_OPEN, "").replace(_CLOSE, "") == text
    ):
        bounds = zip(offsets[::2], offsets[1::2], strict=True)
        return [(start, _end_of_turn(tokenizer, text, stop)) for start, stop in bounds]

    # The template rewrites answers, so compare the rendering before each answer with the one after it.
    spans = []
    for number in answers:
        before = _render(tokenizer, document, messages[:number], prompt=True)
        after = _render(tokenizer, document, messages[: number + 1])
        if not (text.startswith(before) and text.startswith(after)):
            raise UsageError(
                f"{document.where}: the chat template rewrites earlier turns, so the answers cannot be located."
            )
        spans.append((len(before), len(after.rstrip())))
    return spans


def _end_of_turn(tokenizer: Tokenizer, text: str, stop: int) -> int:
    """Return an offset just inside the token that ends the answer at `stop`, since the model must learn that too.

    That is a special token if one follows any whitespace, and otherwise whatever follows any spaces.
    """
    rest = text[stop:].lstrip()
    if not rest.startswith(tokenizer.added_tokens):
        rest = text[stop:].lstrip(" ")
    return len(text) - len(rest) + 1


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """Put markers around a message's content, inside any outer whitespace, which templates often trim."""
    content = message["content"]
    start = len(content) - len(content.lstrip())
    stop = max(start, len(content.rstrip()))
    return {**message, "content": content[:start] + _OPEN + content[start:stop] + _CLOSE + content[stop:]}
