"""Finds where a chat template has put each text of a conversation, by rendering it again with markers around them."""

import dataclasses
import re
from typing import Any, NamedTuple

from highball.data.conversations import REASONING_FIELDS, Conversation, Message

TOOLS = -1  # The turn that a tool's definition belongs to.
# A marker is letters and digits alone, so that no escaping changes it.
_MARKER = re.compile(r"qzxj(\d+)jxzq", re.IGNORECASE)
_INLINE_REASONING = re.compile(r"(\s*(?:<think>)?)(.*?)(</think>)(.*)", re.DOTALL)


class Part(NamedTuple):
    """One text of a conversation. Its markers have the numbers `opening` and `opening` + 1."""

    turn: int
    field: str
    is_reasoning: bool
    opening: int


class MarkedConversation:
    """A copy of a conversation with markers inside the outer whitespace of each text, which templates often trim."""

    def __init__(self, conversation: Conversation) -> None:
        self.parts: list[Part] = []
        tools = conversation.tools and [self._marked_function(tool, TOOLS, "tools") for tool in conversation.tools]
        messages = [self._marked_message(message, turn) for turn, message in enumerate(conversation.messages)]
        self.conversation = dataclasses.replace(conversation, messages=messages, tools=tools)

    def _marked_message(self, message: Message, turn: int) -> Message:
        marked = dict(message)
        for name in REASONING_FIELDS if len(message) > 2 else ():
            if name in message:
                marked[name] = self._marked(message[name], turn, name, is_reasoning=True)
        content = message["content"]
        if message["role"] == "assistant" and "</think>" in content and (inline := _INLINE_REASONING.match(content)):
            reasoning = self._marked(inline[2], turn, "<think> block", is_reasoning=True)
            marked["content"] = inline[1] + reasoning + inline[3] + self._marked(inline[4], turn, "content")
        elif isinstance(content, str):
            # Templates test an empty system prompt, and the content beside calls or reasoning, so those stay empty.
            is_whole_turn = message["role"] != "system" and not message.keys() & {"tool_calls", *REASONING_FIELDS}
            marked["content"] = self._marked(content, turn, "content", even_if_empty=is_whole_turn)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._marked_function(call, turn, "tool_calls") for call in message["tool_calls"]]
        return marked

    def _marked_function(self, holder: dict[str, Any], turn: int, field: str) -> dict[str, Any]:
        if isinstance(holder.get("function"), dict):
            return holder | {"function": self._marked_function(holder["function"], turn, field)}
        name = holder.get("name")
        return holder | {"name": self._marked(name, turn, field)} if isinstance(name, str) else holder

    def _marked(self, text: str, turn: int, field: str, is_reasoning: bool = False, even_if_empty: bool = False) -> str:
        inner = text.strip()
        if not (inner or even_if_empty):
            return text
        opening = 2 * len(self.parts)
        self.parts.append(Part(turn, field, is_reasoning, opening))
        start = len(text) - len(text.lstrip())
        return f"{text[:start]}qzxj{opening}jxzq{inner}qzxj{opening + 1}jxzq{text[start + len(inner) :]}"


def without_markers(rendered: str) -> tuple[str, dict[int, int]]:
    """Return the plain text, and the offset in it at which each marker first stood."""
    pieces = _MARKER.split(rendered)
    offsets: dict[int, int] = {}
    offset = 0
    for text, number in zip(pieces[::2], pieces[1::2], strict=False):
        offset += len(text)
        offsets.setdefault(int(number), offset)
    return "".join(pieces[::2]), offsets
