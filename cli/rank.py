"""One rank, as `dist_lm_train.py` runs it."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from highball.cli.process import exit_now, exit_status_of, import_trainer, print_error, quiet_libraries
from highball.errors import UsageError
from highball.logs import harmless, print_logs
from highball.training.config import Config
from highball.training.flags import FRUITLESS_STARTS, Parser, build_config

if TYPE_CHECKING:
    from highball.tasks.supplied import Batches


def check_required(config: Config, has_batches: bool = False) -> None:
    if not config.model.model_name and config.model.family != "h3":
        raise UsageError("--model-name is missing. Give a Hugging Face model, such as distilbert/distilgpt2.")
    if not config.data.task_name and not has_batches:
        raise UsageError("--task-name is missing. Give the training data: a file, a folder or a Hub data set.")
    if config.data.task_name and has_batches:
        raise UsageError("task_name and `batches` both give the training data. Leave one out.")


def run(
    config: Config,
    start_over: Callable[[str], NoReturn],
    admitted: Callable[[], None],
    batches: "Batches | None" = None,
) -> None:
    quiet_libraries()
    rank = config.layout.rank or 0
    print_logs(rank, speaks=rank == min(config.environment.launched or [0]) if config.elastic.elastic else rank == 0)
    import_trainer()
    from highball.comm.elastic.membership import Supervisor
    from highball.training.startup import run_rank

    run_rank(config, Supervisor(start_over, lambda: exit_now(0), admitted), batches)


class _Reborn:
    """Without a launcher, an elastic rank starts over by replacing its own process."""

    def __init__(self, config: Config) -> None:
        self._fruitless = config.environment.fruitless_starts + 1
        self._most = config.elastic.max_restarts
        self._once = threading.Lock()

    def admitted(self) -> None:
        self._fruitless = 0

    def start_over(self, reason: str) -> NoReturn:
        self._once.acquire()
        if self._fruitless > self._most:
            print_error(f"{reason} This rank has started over {self._most} times in vain (--max-restarts).")
            exit_now(1)
        print(f"{harmless(reason)} Starting over.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        for descriptor in map(int, os.listdir("/dev/fd")):  # torch's sockets would stay open.
            try:
                os.set_inheritable(descriptor, descriptor <= 2)
            except OSError:
                continue
        os.execve(sys.executable, sys.orig_argv, os.environ | {FRUITLESS_STARTS: str(self._fruitless)})


def main(arguments: Sequence[str]) -> int:
    def command() -> None:
        parser = Parser("dist_lm_train.py", "Run one rank of a training job.")
        parser.add_settings()
        config = build_config(parser.parse(arguments))
        check_required(config)
        if config.layout.rank is None and config.layout.ranks > 1:
            raise UsageError(
                f"--rank is missing, and this job has {config.layout.ranks} ranks. Start each with its --rank, "
                "or all of them with `highball train`."
            )
        reborn = _Reborn(config)
        run(config, reborn.start_over, reborn.admitted)

    try:
        status = exit_status_of(command)
    except Exception:
        traceback.print_exc()
        status = 1
    exit_now(status)
