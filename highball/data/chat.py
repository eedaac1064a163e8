"""A conversation through the tokenizer's template, with the loss on the assistant's turns."""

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
_LONGEST_TOKEN = 256  # In characters.
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"  # Private-use characters.


def encode_chat(tokenizer: Tokenizer, document: Document, seq_length: int) -> tuple[Tokens, NDArray[np.bool_]]:
    messages, where = document.messages or [], document.where

    def render(turns: list[dict[str, Any]], prompt: bool = False) -> str:
        template = None if tokenizer.own_template else PLAIN_TEMPLATE
        try:
            return str(
                tokenizer.hf.apply_chat_template(
                    turns, chat_template=template, tokenize=False, add_generation_prompt=prompt
                )
            )
        except Exception as error:  # A template may raise anything.
            raise UsageError(f"{where}: the chat template refuses this conversation: {first_line(error)}") from None

    text = render(messages)
    answers = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and number >= document.given_turns
    ]
    marked = render([_marked(message) if number in answers else message for number, message in enumerate(messages)])
    marks = [found.start() - count for count, found in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", marked))]
    plain = not any("tool_calls" in message for message in messages)
    if plain and len(marks) == 2 * len(answers) and marked.replace(_OPEN, "").replace(_CLOSE, "") == text:
        spans = [
            (start, _end_of_turn(tokenizer, text, stop)) for start, stop in zip(marks[::2], marks[1::2], strict=True)
        ]
    else:  # The template rewrites answers, so go by how the rendering grows with each turn.
        growth = [(render(messages[:number], prompt=True), render(messages[: number + 1])) for number in answers]
        if not all(text.startswith(before) and text.startswith(after) for before, after in growth):
            raise UsageError(f"{where}: the chat template rewrites earlier turns, so the answers cannot be located.")
        spans = [(len(before), len(after.rstrip())) for before, after in growth]
    # A sample is cut short at one sequence anyway, and tokenizing a huge one would take gigabytes.
    tokens, ends = tokenizer.encode_with_ends(text[: max(1 << 20, _LONGEST_TOKEN * seq_length)])
    counted = np.zeros(len(tokens), np.bool_)
    for start, stop in spans:
        last = ends[min(int(np.searchsorted(ends, stop)), len(ends) - 1)]
        counted |= (ends > start) & (ends <= last)
    return tokens, counted


def _end_of_turn(tokenizer: Tokenizer, text: str, stop: int) -> int:
    """Just inside the token that ends the turn, which must be learnt too: a special one, or else whatever follows."""
    rest = text[stop:].lstrip()
    return len(text) - len(rest if rest.startswith(tokenizer.added) else text[stop:].lstrip(" ")) + 1


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """The marks go inside any outer whitespace, which templates often trim."""
    content = message["content"]
    start = len(content) - len(content.lstrip())
    stop = max(start, len(content.rstrip()))
    return {**message, "content": content[:start] + _OPEN + content[start:stop] + _CLOSE + content[stop:]}
