"""Compares the tokens and the loss mask of conversations with `apply_chat_template`, for a folder of chat templates.

Every .jinja file under the folder is tried on conversations with system prompts, reasoning, tools and several turns.
It gets a tokenizer of single bytes, in which each tag that the template writes is a special token.
"""

import argparse
import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import common
from highball.common.errors import UsageError
from highball.data.config import DataConfig
from highball.data.documents import documents_of
from highball.data.encoding import Encoder
from highball.data.rules import DataRules, Reading
from highball.data.tokenizer import Tokenizer

Message = dict[str, Any]

_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Next high tide.", "parameters": _PARAMETERS}}
]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
_END = "<end_of_text>"


def conversations(reasoning_field: str) -> dict[str, dict[str, Any]]:
    """Words in capitals are the assistant's, and must count in the loss. Those that begin with `given` must not."""

    def user(number: int) -> Message:
        return {"role": "user", "content": f"givenquestion{number}"}

    def answer(number: int, reasons: bool = False) -> Message:
        reasoning = {reasoning_field: f"THOUGHT{number}"} if reasons else {}
        return {"role": "assistant", "content": f"ANSWER{number} é.", **reasoning}

    system = {"role": "system", "content": "givensystem"}
    call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    result = {"role": "tool", "tool_call_id": "call00001", "name": "tide", "content": "givenresult"}
    reasoned_call = call | {reasoning_field: "THOUGHT0"}
    return {
        "one turn": {"messages": [user(1), answer(1)]},
        "three turns": {"messages": [user(1), answer(1), user(2), answer(2), user(3), answer(3)]},
        "system": {"messages": [system, user(1), answer(1), user(2), answer(2)]},
        "reasoning": {"messages": [user(1), answer(1, True)]},
        "reasoning twice": {"messages": [system, user(1), answer(1, True), user(2), answer(2, True)]},
        "no thinking": {
            "messages": [user(1), answer(1), user(2), answer(2)],
            "chat_template_kwargs": {"enable_thinking": False},
        },
        "tool call": {"messages": [user(1), call], "tools": _TOOLS},
        "tools": {"messages": [system, user(1), call, result, answer(1), user(2), answer(2)], "tools": _TOOLS},
        "tools and reasoning": {
            "messages": [user(1), reasoned_call, result, answer(1, True), user(2), answer(2, True)],
            "tools": _TOOLS,
        },
    }


def save_tokenizer(template: str, folder: str) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{3,}\]", template))))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<start>", eos_token=_END, chat_template=template
    )
    tokenizer.save_pretrained(folder)


class Comparison:
    def __init__(self, folder: str) -> None:
        self._oracle = AutoTokenizer.from_pretrained(folder)
        self._tokenizer = Tokenizer(folder)
        self._rules = DataRules()
        self._encoder = Encoder(Reading(DataConfig(seq_length=1 << 14), self._tokenizer, self._rules))
        self._needs_parts = False
        with contextlib.suppress(Exception):  # A template may raise anything.
            self._needs_parts = "given" not in self._rendered({"messages": [{"role": "user", "content": "given"}]}, 1)

    def _rendered(self, row: dict[str, Any], turns: int, prompt: bool = False) -> str:
        """As its own users would, this gives a template arguments as JSON, or content as parts, if it needs that."""
        if self._needs_parts:
            parts = [
                each | {"content": [{"type": "text", "text": each.get("content") or ""}]} for each in row["messages"]
            ]
            row = row | {"messages": parts}
        options = {"tools": row.get("tools"), "tokenize": False, "add_generation_prompt": prompt}
        options |= row.get("chat_template_kwargs", {})
        try:
            return str(self._oracle.apply_chat_template(row["messages"][:turns], **options))
        except TypeError:
            as_text = json.dumps(row["messages"][:turns]).replace('{"port": "Brest"}', json.dumps('{"port": "Brest"}'))
            return str(self._oracle.apply_chat_template(json.loads(as_text), **options))

    def check(self, row: dict[str, Any]) -> tuple[str, list[str]]:
        """Return "equal", "split", "refused" or a fault, and the examples with brackets around what counts."""
        messages = row["messages"]
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            whole = self._rendered(row, len(messages))
            each = [self._rendered(row, turn + 1) for turn in answers]
            is_lost = any(
                word not in text for turn, text in zip(answers, each, strict=True) for word in _words(messages[turn])
            )
            is_lost |= any(word not in whole for message in messages for word in re.findall(r"given\w+", str(message)))
            is_lost |= "tools" in row and "Next high tide" not in whole
        except Exception:  # The template itself refuses.
            is_lost = True
        try:
            examples = list(self._encoder.encode(list(documents_of(row, "row", None))))
        except UsageError as error:
            return "refused" if is_lost else f"REFUSED: {error}", []
        if is_lost:
            return "SOMETHING IS LOST IN SILENCE", []
        must_split = any(word not in whole for turn in answers for word in _words(messages[turn]))
        expected = list(zip(each, ([turn] for turn in answers), strict=True)) if must_split else [(whole, answers)]
        shown = [self._bracketed(example.parts[0], example.counted) for example in examples]
        if len(examples) != len(expected):
            return f"{len(examples)} EXAMPLES, NOT {len(expected)}", shown
        for example, brackets, (text, turns) in zip(examples, shown, expected, strict=True):
            tokens = self._oracle(text, add_special_tokens=False).input_ids
            if example.parts[0].tolist() not in (tokens, [*tokens, self._tokenizer.end]):
                return "OTHER TOKENS", shown
            if fault := self._fault_in_mask(row, turns, brackets):
                return fault, shown
        return "split" if must_split else "equal", shown

    def _fault_in_mask(self, row: dict[str, Any], turns: list[int], brackets: str) -> str:
        spans = re.findall("⟦(.*?)⟧", brackets, re.DOTALL)
        if len(spans) != len(turns) or any("given" in span for span in spans):
            return "THE MASK COVERS OTHER TEXT"
        for turn, span in zip(turns, spans, strict=True):
            if any(word not in span for word in _words(row["messages"][turn])) or not span.endswith((">", "]")):
                return "THE MASK MISSES A TEXT OR THE END OF A TURN"
        # The last turn must be exactly what follows the generation prompt, less an empty reasoning block.
        prompt = self._rendered(row, turns[-1], prompt=True)
        before = brackets[: brackets.rindex("⟦")].replace("⟦", "").replace("⟧", "")
        if _without_reasoning_tags(prompt[prompt.rindex("given") :]) != _without_reasoning_tags(
            before[before.rindex("given") :]
        ):
            return "THE MASK BEGINS ELSEWHERE THAN THE PROMPT ENDS"
        always_prompts = self._rendered(row, turns[-1] + 1) == self._rendered(row, turns[-1] + 1, prompt=True)
        return (
            ""
            if always_prompts or not brackets[brackets.rindex("⟧") + 1 :].replace(_END, "").strip()
            else "THE MASK ENDS EARLY"
        )

    def _bracketed(self, tokens: Any, counted: Any) -> str:
        edges = [index for index in range(1, len(tokens)) if counted[index] != counted[index - 1]]
        runs = [(start, stop) for start, stop in zip([0, *edges], [*edges, len(tokens)], strict=True)]
        texts = [(self._tokenizer.decode(tokens[start:stop]), counted[start]) for start, stop in runs]
        return "".join(f"⟦{text}⟧" if counts else text for text, counts in texts)


def _words(message: Message) -> list[str]:
    return re.findall(r"ANSWER\d|THOUGHT\d|Brest", str(message))


def _without_reasoning_tags(text: str) -> str:
    return re.sub(r"</?[\w:]*think\w*>|<\|channel>thought|<channel\|>|\s", "", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--show", action="store_true", help="Print every example, with ⟦…⟧ around what counts.")
    flags = parser.parse_args()
    rows = []
    faults = 0
    for path in sorted(flags.folder.rglob("*.jinja")):
        template = path.read_text(encoding="utf-8")
        fields = [
            name for name in ("reasoning_content", "thinking", "reasoning") if re.search(rf"[.'\"]{name}\b", template)
        ]
        with tempfile.TemporaryDirectory() as folder:
            save_tokenizer(template, folder)
            comparison = Comparison(folder)
        results = []
        for name, row in conversations([*fields, "reasoning_content"][0]).items():
            result, shown = comparison.check(row)
            is_fault = result not in ("equal", "split", "refused")
            faults += is_fault
            results.append("FAULT" if is_fault else result)
            if is_fault or flags.show:
                print(
                    f"{path}, {name}: {result}", *(f"    {text[-400:]!r}" for text in shown), sep="\n", file=sys.stderr
                )
        rows.append([path.relative_to(flags.folder), *results])
    common.print_table(["template", *conversations("")], rows)
    sys.exit(f"{faults} faults." if faults else None if rows else f"{flags.folder} has no .jinja file.")


if __name__ == "__main__":
    main()
