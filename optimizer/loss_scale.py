"""The loss scale that keeps fp16 gradients in range. torch's GradScaler has no hysteresis, floor or ceiling."""

from highball.optimizer.config import PrecisionConfig


class LossScale:
    """Ranks that share an update see the same overflows, so their scales stay equal without any message."""

    def __init__(self, config: PrecisionConfig, enabled: bool) -> None:
        self.enabled = enabled
        self._config = config
        self._dynamic = enabled and not config.loss_scale
        self.value = (config.loss_scale or config.initial_loss_scale) if enabled else 1.0
        self._clean = self._overflows = 0

    @property
    def can_fall(self) -> bool:
        return self._dynamic and self.value > self._config.min_loss_scale

    def record(self, overflowed: bool) -> None:
        if not self._dynamic:
            return
        self._clean = 0 if overflowed else self._clean + 1
        self._overflows += overflowed
        if self._overflows >= self._config.hysteresis:
            self.value = max(self.value / 2, self._config.min_loss_scale)
            self._overflows = 0
        elif self._clean >= self._config.loss_scale_window:
            self.value = min(self.value * 2, self._config.max_loss_scale)
            self._clean = 0
            self._overflows = 0

    def state(self) -> dict[str, float] | None:
        return {"value": self.value, "clean": self._clean, "overflows": self._overflows} if self._dynamic else None

    def restore(self, state: dict[str, float] | None) -> None:
        if state and self._dynamic:
            self.value = min(max(state["value"], self._config.min_loss_scale), self._config.max_loss_scale)
            self._clean, self._overflows = int(state["clean"]), int(state["overflows"])
