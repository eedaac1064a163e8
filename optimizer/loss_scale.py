"""The loss scale that keeps fp16 gradients in range. torch's GradScaler has no hysteresis, floor or ceiling."""

from highball.optimizer.config import PrecisionConfig


class LossScale:
    """The factor, `value`, by which the loss is multiplied before backward. It is 1 unless `enabled`.

    A dynamic scale halves after --hysteresis overflows, and doubles after --loss-scale-window updates in a row without
    one. Ranks that share an update see the same overflows, so their scales stay equal without any message.
    """

    def __init__(self, config: PrecisionConfig, enabled: bool) -> None:
        self.enabled = enabled
        self._config = config
        self._dynamic = enabled and not config.loss_scale
        self.value = (config.loss_scale or config.initial_loss_scale) if enabled else 1.0
        self._clean_updates = 0
        self._overflows = 0

    @property
    def can_fall(self) -> bool:
        """Whether further overflows would lower the scale."""
        return self._dynamic and self.value > self._config.min_loss_scale

    def record(self, overflowed: bool) -> None:
        """Adjust the scale after an update."""
        if not self._dynamic:
            return
        self._clean_updates = 0 if overflowed else self._clean_updates + 1
        self._overflows += overflowed
        if self._overflows >= self._config.hysteresis:
            self.value = max(self.value / 2, self._config.min_loss_scale)
            self._overflows = 0
        elif self._clean_updates >= self._config.loss_scale_window:
            self.value = min(self.value * 2, self._config.max_loss_scale)
            self._clean_updates = 0
            self._overflows = 0

    def state(self) -> dict[str, float] | None:
        """Return what a checkpoint stores, which is nothing for a fixed scale."""
        if not self._dynamic:
            return None
        return {"value": self.value, "clean": self._clean_updates, "overflows": self._overflows}

    def restore(self, state: dict[str, float] | None) -> None:
        if state and self._dynamic:
            self.value = min(max(state["value"], self._config.min_loss_scale), self._config.max_loss_scale)
            self._clean_updates = int(state["clean"])
            self._overflows = int(state["overflows"])
