"""How far a run has come."""

from dataclasses import dataclass


@dataclass
class TrainState:
    """A step is one iteration; an update is `accumulation` of them. A count inside an accumulation rounds up."""

    total_steps: int
    accumulation: int
    step: int = 0
    update: int = 0
    tokens: int = 0

    @property
    def done(self) -> bool:
        return self.step >= self.total_steps

    def tick(self, tokens: int) -> None:
        self.step += self.accumulation
        self.update += 1
        self.tokens += tokens

    def due(self, every: int) -> bool:
        """Whether the last update passed a multiple of `every` steps. What is due at the end is left to the end."""
        return bool(every) and not self.done and self.step // every > (self.step - self.accumulation) // every

    def updates_at(self, step: int) -> int:
        return self.update + -(-(step - self.step) // self.accumulation)
