"""How the first release turned rows into tokens. The runs that it started go on in this way, so never change it.

It differs from today's rules in what it dropped or left out of the loss: tools, reasoning, weights and Alpaca's
history. It also tokenized an answer apart from its prompt, and began no plain text with the start token.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from highball.common.errors import UsageError, first_line
from highball.common.text import abbreviated_list
from highball.data.chat_template import PLAIN_TEMPLATE
from highball.data.conversations import Conversation
from highball.data.documents import Document
from highball.data.fields import checked_text, field_key
from highball.data.tokenizer import Tokenizer, Tokens

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "inputs_pretokenized", "inputs", "input")
_ANSWER_FIELDS = ("completion", "response", "answer", "output", "targets_pretokenized", "targets", "target")
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "bot", "model", "chatgpt", "ai"), "assistant")}
_SYSTEM_FIELDS = ("system", "system_prompt")
# Two private-use characters, which mark where an answer starts and ends in the rendered text.
_OPEN = "\U000f0000"
_CLOSE = "\U000f0001"


def documents_of(row: Any, where: str, text_field: str | None) -> Iterator[Document]:
    """Yield the documents in a row. A row whose text is empty has none."""
    if isinstance(row, str) and text_field is None:
        row = {"text": row}
    if not isinstance(row, Mapping):
        raise UsageError(f"{where}: a row must be an object with fields, but this is {json.dumps(row)[:60]}.")
    fields = {field_key(name): value for name, value in row.items()}
    if len(fields) < len(row):
        raise UsageError(
            f"{where}: two fields differ only in case or spaces, among {abbreviated_list(row, 8)}. Rename one."
        )
    if text_field is not None:
        yield from _text_document(fields, field_key(text_field), where, text_field)
    elif "definition" in fields and "instances" in fields:
        yield from _natural_instructions(fields, where)
    elif chat := next((name for name in _CHAT_FIELDS if fields.get(name)), None):
        messages = _parse_messages(fields[chat], where)
        system = next((fields[name] for name in _SYSTEM_FIELDS if fields.get(name)), None)
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": _as_text(system, "system", where)})
        yield Document(where, chat, conversation=_conversation(messages, 0))
    elif pair := _prompt_and_answer_fields(fields):
        yield _prompted_document(fields, *pair, where)
    elif any(value not in (None, "") for value in fields.values()):
        yield from _text_document(fields, "text", where, None)


def _text_document(fields: Mapping[str, Any], name: str, where: str, text_field: str | None) -> Iterator[Document]:
    if name not in fields:
        wanted = f"no field {text_field!r} (--text-field)" if text_field else "no text, prompt and answer, or messages"
        raise UsageError(
            f"{where}: the row has {wanted}. It has {abbreviated_list(fields, 8)}. Name one with --text-field."
        )
    if (text := _as_text(fields[name], name, where)) and not text.isspace():
        yield Document(where, name, text)


def _prompt_and_answer_fields(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the names of the row's prompt and answer fields, if it has both. Fields with a value are preferred."""
    # Tables fill absent cells with nulls or blanks, so a row with `text` is a pair only if it has an answer.
    answers = [name for name in _ANSWER_FIELDS if fields.get(name) not in (None, "")]
    if not answers and not fields.get("text"):
        answers = [name for name in _ANSWER_FIELDS if name in fields]
    prompts = [name for name in _PROMPT_FIELDS if name in fields]
    prompts.sort(key=lambda name: fields[name] in (None, ""))
    return (prompts[0], answers[0]) if prompts and answers else None


def _prompted_document(fields: Mapping[str, Any], prompt_field: str, answer_field: str, where: str) -> Document:
    names = f"{prompt_field} and {answer_field}"
    asked = fields[prompt_field]
    answered = fields[answer_field]
    if isinstance(asked, list) and isinstance(answered, list):
        return Document(where, names, conversation=_conversation(_parse_messages(asked + answered, where), len(asked)))
    answer = _as_text(answered, answer_field, where)
    parts = {prompt_field: _as_text(asked, prompt_field, where)}
    for name in (*_SYSTEM_FIELDS, "text", *_PROMPT_FIELDS, "context"):
        # Other fields add to the prompt, unless they only repeat it: `text` is often the whole sample again.
        extra = fields.get(name)
        if not isinstance(extra, str) or not extra.strip():
            continue
        if name == "text":
            repeats = parts[prompt_field].strip() in extra
        else:
            repeats = any(extra in part for part in parts.values())
        if not repeats:
            parts[name] = checked_text(extra, where)
    order = sorted(parts, key=lambda name: (name not in _SYSTEM_FIELDS, name != "text"))
    names = f"{', '.join(order)} and {answer_field}"
    prompt = "\n\n".join(parts[name] for name in order)
    if order[-1] != "prompt" and not (prompt[-1:].isspace() or answer[:1].isspace()):
        prompt += "\n"  # A `prompt` is taken as it stands; the other fields are bare sentences.
    return Document(where, names, answer, prompt)


def _natural_instructions(fields: Mapping[str, Any], where: str) -> Iterator[Document]:
    """Yield one sample for each instance of a task in the Natural Instructions format."""

    def first(value: Any) -> Any:
        return value[0] if isinstance(value, list) and value else value

    definition = _as_text(first(fields["definition"]), "Definition", where)
    for number, instance in enumerate(fields["instances"] or [], start=1):
        at = f"{where}, instance {number}"
        if not isinstance(instance, Mapping) or not {"input", "output"} <= instance.keys():
            raise UsageError(f"{at}: an instance needs an input and an output.")
        prompt = f"{definition}\n\nInput: {_as_text(instance['input'], 'input', at)}\nOutput:"
        yield Document(at, "Definition and Instances", " " + _as_text(first(instance["output"]), "output", at), prompt)


def _parse_messages(value: Any, where: str) -> list[dict[str, Any]]:
    """Convert messages in the OpenAI or ShareGPT format to the form that chat templates take."""
    if isinstance(value, str):  # A table stores them in one cell, as JSON.
        try:
            value = json.loads(value)
        except ValueError as error:
            raise UsageError(f"{where}: the messages are not valid JSON: {error}.") from None
    if not isinstance(value, list) or not all(isinstance(message, Mapping) for message in value):
        raise UsageError(f"{where}: messages must be a list of objects, each with a role and content.")
    messages = []
    for message in value:
        fields = {field_key(name): item for name, item in message.items() if item is not None}
        role = fields.pop("role", fields.pop("from", None))
        content = fields.pop("content", fields.pop("value", None))
        if not isinstance(role, str) or (content is None and "tool_calls" not in fields):
            raise UsageError(
                f"{where}: each message needs a role and content, but one has {abbreviated_list(message)}."
            )
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(_as_text(part["text"], "content", where) for part in content)
        role = _ROLES.get(field_key(role), field_key(role))
        messages.append({**fields, "role": role, "content": _as_text(content or "", "content", where)})
    return messages


def _as_text(value: Any, name: str, where: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        found = "null" if value is None else f"a {type(value).__name__}"
        raise UsageError(f"{where}: {name} must be text, but it is {found}.")
    return checked_text(value, where)


def _conversation(messages: list[dict[str, Any]], prompt_turns: int) -> Conversation:
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    return Conversation(messages, [number for number in answers if number >= prompt_turns])


def encode_sample(tokenizer: Tokenizer, document: Document, seq_length: int) -> tuple[Tokens, NDArray[np.bool_]]:
    """Return a sample's tokens and their loss mask."""
    end = np.array([tokenizer.end], np.int32)
    if document.conversation:
        tokens, counted = _encode_chat(tokenizer, document, document.conversation, seq_length)
        if tokenizer.end in tokens[-2:]:
            return tokens, counted
        return np.append(tokens, end), np.append(counted, counted[-2:].any())
    prompt, answer = tokenizer.encode([document.prompt or "", document.text])
    tokens = np.concatenate([np.array(tokenizer.start, np.int32), prompt, answer, end])
    return tokens, (np.arange(len(tokens)) >= len(tokenizer.start) + len(prompt)) & (len(answer) > 0)


def _encode_chat(
    tokenizer: Tokenizer, document: Document, conversation: Conversation, seq_length: int
) -> tuple[Tokens, NDArray[np.bool_]]:
    """Return the conversation's tokens and their loss mask, both of shape (tokens,)."""
    text = _render(tokenizer, document, conversation.messages)
    spans = _answer_spans(tokenizer, document, conversation, text)
    # A sample is truncated to one sequence anyway, and tokenizing a huge one would take gigabytes.
    found = tokenizer.hf(text[: max(1 << 20, 256 * seq_length)], add_special_tokens=False, return_offsets_mapping=True)
    tokens = np.array(found.input_ids, np.int32)
    ends = np.array([end for _, end in found.offset_mapping], np.int64)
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


def _answer_spans(
    tokenizer: Tokenizer, document: Document, conversation: Conversation, text: str
) -> list[tuple[int, int]]:
    """Return the range of characters that each answer covers in `text`, the rendered conversation."""
    messages = conversation.messages
    answers = conversation.trained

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
