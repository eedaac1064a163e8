"""What a row of data means: plain text, a prompt and its answer, or a conversation."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from highball.common.errors import UsageError
from highball.common.text import some_of

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", "instruction", "question", "query", "inputs_pretokenized", "inputs", "input")
_ANSWER_FIELDS = ("completion", "response", "answer", "output", "targets_pretokenized", "targets", "target")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"chatgpt": "assistant", "ai": "assistant"}
_SYSTEM_FIELDS = ("system", "system_prompt")


@dataclass(frozen=True)
class Document:
    where: str  # The file and line, for errors.
    fields: str  # The fields that it came from.
    text: str = ""  # Its tokens count in the loss.
    prompt: str | None = None  # Comes before the text, and does not count.
    messages: list[dict[str, Any]] | None = None
    given_turns: int = 0  # The first messages, which are a prompt whoever speaks.
    continues: bool = False  # The next one is more of the same document.


def field_key(name: object) -> str:
    return str(name).strip().lower()


def has_known_fields(names: list[str], text_field: str | None) -> bool:
    keys = {field_key(name) for name in names}
    if text_field is not None:
        return field_key(text_field) in keys
    return not keys.isdisjoint(("text", *_CHAT_FIELDS)) or not (
        keys.isdisjoint(_PROMPT_FIELDS) or keys.isdisjoint(_ANSWER_FIELDS)
    )


def documents_of(row: Any, where: str, text_field: str | None) -> Iterator[Document]:
    """Nothing for a row whose text is empty."""
    if isinstance(row, str) and text_field is None:
        row = {"text": row}
    if not isinstance(row, Mapping):
        raise UsageError(f"{where}: a row must be an object with fields, but this is {json.dumps(row)[:60]}.")
    fields = {field_key(name): value for name, value in row.items()}
    if len(fields) < len(row):
        raise UsageError(f"{where}: two fields differ only in case or spaces, among {some_of(row, 8)}. Rename one.")
    if text_field is not None:
        yield from _text(fields, field_key(text_field), where, text_field)
    elif "definition" in fields and "instances" in fields:
        yield from _natural_instructions(fields, where)
    elif chat := next((name for name in _CHAT_FIELDS if fields.get(name)), None):
        messages = _messages(fields[chat], where)
        system = next((fields[name] for name in _SYSTEM_FIELDS if fields.get(name)), None)
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": _string(system, "system", where)})
        yield Document(where, chat, messages=messages)
    elif pair := _pair(fields):
        yield _answered(fields, *pair, where)
    elif any(value not in (None, "") for value in fields.values()):
        yield from _text(fields, "text", where, None)


def _text(fields: Mapping[str, Any], name: str, where: str, text_field: str | None) -> Iterator[Document]:
    if name not in fields:
        wanted = f"no field {text_field!r} (--text-field)" if text_field else "no text, prompt and answer, or messages"
        raise UsageError(f"{where}: the row has {wanted}. It has {some_of(fields, 8)}. Name one with --text-field.")
    if (text := _string(fields[name], name, where)) and not text.isspace():
        yield Document(where, name, text)


def _pair(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    # Tables fill absent cells with nulls or blanks, so a row with `text` is a pair only if it has an answer.
    answers = [name for name in _ANSWER_FIELDS if fields.get(name) not in (None, "")]
    if not answers and not fields.get("text"):
        answers = [name for name in _ANSWER_FIELDS if name in fields]
    prompts = sorted((name for name in _PROMPT_FIELDS if name in fields), key=lambda name: fields[name] in (None, ""))
    return (prompts[0], answers[0]) if prompts and answers else None


def _answered(fields: Mapping[str, Any], prompt_field: str, answer_field: str, where: str) -> Document:
    names, asked, answered = f"{prompt_field} and {answer_field}", fields[prompt_field], fields[answer_field]
    if isinstance(asked, list) and isinstance(answered, list):
        return Document(where, names, messages=_messages(asked + answered, where), given_turns=len(asked))
    answer = _string(answered, answer_field, where)
    parts = {prompt_field: _string(asked, prompt_field, where)}
    for name in (*_SYSTEM_FIELDS, "text", *_PROMPT_FIELDS, "context"):
        # Other fields add to the prompt, unless they only repeat it: `text` is often the whole sample again.
        if isinstance(more := fields.get(name), str) and more.strip():
            repeats = (
                parts[prompt_field].strip() in more if name == "text" else any(more in part for part in parts.values())
            )
            parts |= {} if repeats else {name: checked_text(more, where)}
    order = sorted(parts, key=lambda name: (name not in _SYSTEM_FIELDS, name != "text"))
    names = f"{', '.join(order)} and {answer_field}"
    prompt = "\n\n".join(parts[name] for name in order)
    if order[-1] != "prompt" and not (prompt[-1:].isspace() or answer[:1].isspace()):
        prompt += "\n"  # A `prompt` is taken as it stands; the other fields are bare sentences.
    return Document(where, names, answer, prompt)


def _natural_instructions(fields: Mapping[str, Any], where: str) -> Iterator[Document]:
    def first(value: Any) -> Any:
        return value[0] if isinstance(value, list) and value else value

    definition = _string(first(fields["definition"]), "Definition", where)
    for number, instance in enumerate(fields["instances"] or [], start=1):
        at = f"{where}, instance {number}"
        if not isinstance(instance, Mapping) or not {"input", "output"} <= instance.keys():
            raise UsageError(f"{at}: an instance needs an input and an output.")
        prompt = f"{definition}\n\nInput: {_string(instance['input'], 'input', at)}\nOutput:"
        yield Document(at, "Definition and Instances", " " + _string(first(instance["output"]), "output", at), prompt)


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(value, str):  # A table's cell.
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
            raise UsageError(f"{where}: each message needs a role and content, but one has {some_of(message)}.")
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(_string(part["text"], "content", where) for part in content)
        role = _ROLES.get(field_key(role), field_key(role))
        messages.append({**fields, "role": role, "content": _string(content or "", "content", where)})
    return messages


def _string(value: Any, name: str, where: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        found = "null" if value is None else f"a {type(value).__name__}"
        raise UsageError(f"{where}: {name} must be text, but it is {found}.")
    return checked_text(value, where)


def checked_text(text: str, where: str) -> str:
    """Files are decoded leniently, so that a bad byte can be reported here, with its line."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 20) : error.end + 20].encode(errors="replace").decode()
            raise UsageError(f"{where}: the text is not valid UTF-8 near {near!r}. Save the file as UTF-8.") from None
    return text
