"""What a rank settles with the others between updates: whether to go on, and who saves."""

from highball.timeline import span
from highball.training.reporter import DUTIES, Reporter
from highball.training.run import Run
from highball.training.stopping import Stopper


class Crew:
    """Of a job whose ranks never change."""

    def __init__(self, run: Run, reporter: Reporter, stopper: Stopper) -> None:
        self._run, self._reporter, self._stopper = run, reporter, stopper
        self._turns = 0
        reporter.assume(self.duties)

    @property
    def duties(self) -> set[str]:
        return {"disk", *(DUTIES if not self._run.config.layout.replica else ())}

    def may_go_on(self) -> bool:
        self._turns += 1
        return self._stopper.may_begin(self._turns - 1)

    def updated(self) -> None: ...

    def save(self) -> None:
        if "disk" in self.duties:
            self._reporter.catch_up()
            with span("saving"):
                self._run.save()

    def save_last(self) -> None:
        if "disk" in self.duties:
            self._run.save(last=True)

    def leave(self) -> None:
        """The run is being stopped."""
        self._reporter.catch_up()
