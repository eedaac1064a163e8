"""What a rank settles with the others between updates: whether to go on, and who saves."""

from highball.common.timeline import span
from highball.training.metrics.reporter import Reporter
from highball.training.requests import Request, Requests
from highball.training.run import Run


class Crew:
    """Of a job whose ranks never change."""

    def __init__(self, run: Run, reporter: Reporter, requests: Requests) -> None:
        self._run = run
        self._reporter = reporter
        self._requests = requests
        self._first_step = run.progress.step
        reporter.assume(self.duties)

    @property
    def duties(self) -> set[str]:
        topology = self._run.topology
        launched = self._run.config.environment.launched
        speaks = topology.rank == min(launched) if launched else topology.is_first_on_machine
        return {"disk", *(["metrics", "wandb"] if topology.rank == 0 else []), *(["terminal"] if speaks else [])}

    def may_go_on(self) -> bool:
        request = self._requests.before_update()
        if request == Request.SAVE and self._run.progress.step > self._first_step:
            self.save()
        return request != Request.STOP

    def updated(self) -> None: ...

    def save(self) -> None:
        self._requests.note_save()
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
