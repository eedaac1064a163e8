"""One rank, as `dist_lm_train.py` runs it."""

import traceback
from collections.abc import Sequence

from highball.cli.process import exit_now, exit_status_of, quiet_libraries
from highball.errors import UsageError
from highball.logs import print_logs
from highball.training.config import Config
from highball.training.flags import Parser, build_config


def check_required(config: Config) -> None:
    if not config.model.model_name and config.model.family != "h3":
        raise UsageError("--model-name is missing. Give a Hugging Face model, such as distilbert/distilgpt2.")
    if not config.data.task_name:
        raise UsageError("--task-name is missing. Give the training data: a file, a folder or a Hub data set.")


def run(config: Config) -> None:
    quiet_libraries()
    print_logs(config.layout.rank or 0)
    from highball.training.startup import run_rank

    run_rank(config)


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
        run(config)

    try:
        status = exit_status_of(command)
    except Exception:
        traceback.print_exc()
        status = 1
    exit_now(status)
