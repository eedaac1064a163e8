"""Declaring settings: each field of a config dataclass is a flag, and carries its help and its limits."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from highball.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Flag:
    help: str
    choices: Sequence[Any] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    variable: str | None = None  # Read from the environment when the flag is not given.
    per_rank: bool = False  # May differ between the ranks of a job.


def flag(default: Any, help: str, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={"flag": Flag(help, **details)})


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def check_value(name: str, value: Any, spec: Flag) -> None:
    if value is None:
        return
    if spec.choices and value not in spec.choices:
        raise UsageError(f"{name} is {value!r}, but must be one of: {', '.join(map(str, spec.choices))}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"{name} is {value}, but must be a finite number.")
    if spec.at_least is not None and value < spec.at_least:
        raise UsageError(f"{name} is {value}, but must be at least {spec.at_least}.")
    if spec.above is not None and value <= spec.above:
        raise UsageError(f"{name} is {value}, but must be above {spec.above}.")
    if spec.at_most is not None and value > spec.at_most:
        raise UsageError(f"{name} is {value}, but must be at most {spec.at_most}.")
    if spec.below is not None and value >= spec.below:
        raise UsageError(f"{name} is {value}, but must be below {spec.below}.")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of the config dataclasses: an instance is always within its limits."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_value(flag_name(field.name), getattr(self, field.name), field.metadata["flag"])
        self.check()

    def check(self) -> None:
        """Refuse combinations of fields that make no sense."""
