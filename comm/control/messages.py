"""Messages between ranks: dataclasses, sent as JSON in an envelope that names the protocol.

A receiver checks the types, and ignores fields that it does not know. So a later release can add a field with a
default, and need not raise `PROTOCOL`.
"""

import dataclasses
import functools
import json
from typing import Any, TypeVar

from pydantic import TypeAdapter

import highball

T = TypeVar("T")

PROTOCOL = 2  # The first release sent bare objects, and counts as 1.


class BadMessage(Exception):
    """The bytes are not a message of the expected type."""


class IncompatibleMessage(BadMessage):
    """The sender speaks another version of the protocol."""

    def __init__(self, version: str, protocol: object) -> None:
        super().__init__(
            f"Highball {version[:20]} (protocol {str(protocol)[:20]}), "
            f"but this is Highball {highball.__version__} (protocol {PROTOCOL})"
        )


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(value: Any) -> Any:
    """Turn dataclasses, at any depth, into plain JSON values."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def from_json(kind: type[T], value: Any) -> T:
    try:
        result: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValueError as error:
        raise BadMessage(str(error)) from None
    return result


def encode(message: Any) -> bytes:
    envelope = {"protocol": PROTOCOL, "highball": highball.__version__, "message": message}
    return json.dumps(envelope, default=dataclasses.asdict, separators=(",", ":")).encode()


def decode(kind: type[T], data: bytes) -> T:
    try:
        envelope = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadMessage(str(error)) from None
    if not isinstance(envelope, dict) or "protocol" not in envelope:
        raise IncompatibleMessage("0.1", 1)
    if envelope["protocol"] != PROTOCOL:
        raise IncompatibleMessage(str(envelope.get("highball")), envelope["protocol"])
    return from_json(kind, envelope.get("message"))
