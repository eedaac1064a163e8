"""Interprets a row of data as plain text, a prompt with its answer, or a conversation."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from highball.common.errors import UsageError
from highball.common.text import abbreviated_list

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "inputs_pretokenized", "inputs", "input")
_ANSWER_FIELDS = ("completion", "response", "answer", "output", "targets_pretokenized", "targets", "target")
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "bot", "model", "chatgpt", "ai"), "assistant")}
_SYSTEM_FIELDS = ("system", "system_prompt")


@dataclass(frozen=True)
class Document:
    """One unit of training data before tokenization. One with a `prompt` or `messages` is called a sample."""

    where: str  # The file and line, for error messages.
    fields: str  # The names of the row's fields that were used.
    text: str = ""  # The loss covers these tokens.
    prompt: str | None = None  # This precedes the text, and the loss does not cover it.
    messages: list[dict[str, Any]] | None = None
    prompt_turns: int = 0  # This many leading messages are outside the loss, whatever their role.
    continues: bool = False  # A long text is read in parts, and this is true for all but the last.


def field_key(name: object) -> str:
    return str(name).strip().lower()


def has_known_fields(names: list[str], text_field: str | None) -> bool:
    """Return whether a row with these field names can be interpreted."""
    keys = {field_key(name) for name in names}
    if text_field is not None:
        return field_key(text_field) in keys
    return not keys.isdisjoint(("text", *_CHAT_FIELDS)) or not (
        keys.isdisjoint(_PROMPT_FIELDS) or keys.isdisjoint(_ANSWER_FIELDS)
    )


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
        yield Document(where, chat, messages=messages)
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
        return Document(where, names, messages=_parse_messages(asked + answered, where), prompt_turns=len(asked))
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


def checked_text(text: str, where: str) -> str:
    """Return the text, or raise an error if it is not valid UTF-8.

    Files are decoded leniently, so that a bad byte can be reported here together with its line.
    """
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.end + 20].encode(errors="replace").decode()
            raise UsageError(f"{where}: the text is not valid UTF-8 near {near!r}. Save the file as UTF-8.") from None
    return text
