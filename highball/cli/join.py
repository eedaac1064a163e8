"""`highball join` trains as one site of a host's run."""

import argparse
import dataclasses
import logging
import os
import socket
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from highball.cli.child import Job
from highball.cli.launcher import launch
from highball.cli.plan import model_sizes_of
from highball.cli.process import import_trainer
from highball.cli.train import own_ranks
from highball.comm.rpc import sites_pb2 as pb
from highball.comm.rpc.invite import INVITE_HELP, Invite, read_invite
from highball.comm.rpc.wire import MAX_NAME_LENGTH
from highball.common.digests import digest_of_json
from highball.common.errors import HighballError, UsageError
from highball.common.logs import print_logs
from highball.sites.config import HOST_FLAGS, SITE_FLAGS, SITE_MODES, SiteConfig
from highball.training.config.flags import Parser, build_config, build_section
from highball.training.config.run_config import Config

log = logging.getLogger(__name__)

_LAYOUT_FLAGS = ("pipeline_group_size", "data_group_size", "tensor_group_size", "world_size", "rank", "cuda_id")
_USABLE_MEMORY = 0.85  # Of a GPU.


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser("highball join INVITE", description)
    parser.add_argument("invite", nargs="?", metavar="INVITE", help=INVITE_HELP)
    parser.add_argument("--ranks", metavar="4-7", help="Of a site on several machines, start only these ranks here.")
    parser.add_section(SiteConfig)
    parser.add_settings(SITE_FLAGS)
    parser.add_config_file()
    parser.refuse(HOST_FLAGS - SITE_FLAGS, "belongs to the run, so only the host takes it")
    parsed = parser.parse(arguments)
    site = build_section(SiteConfig, parsed)
    if (parsed.dp_mode or SITE_MODES[0]).lower() not in SITE_MODES:
        raise UsageError(
            f"--dp-mode is {parsed.dp_mode}, but the ranks of a site take exact steps: use {', '.join(SITE_MODES)}. "
            "The host chooses how the sites sync."
        )
    config = build_config(parsed)
    ranks = own_ranks(parsed.ranks, config.layout)
    if len(ranks) < config.layout.ranks and not site.name:
        raise UsageError("--name is missing. A site on several machines needs the same one on each.")
    invite = read_invite(parsed.invite)
    print_logs(0, is_logging_rank=True)
    import_trainer()
    from highball.sites.site.session import SettingsChanged

    while True:
        try:
            return _join(parsed, site, invite, config.cache_folder, has_leader=0 in ranks)
        except HighballError as error:
            if error.exit_status != SettingsChanged.exit_status:
                raise
        log.info("The host's settings have changed, so this site starts again.")


def _join(parsed: argparse.Namespace, site: SiteConfig, invite: Invite, cache: Path, has_leader: bool) -> None:
    from highball.sites.site.admission import claimed_name, fetch_description, machine_token
    from highball.sites.site.downloads import run_folder
    from highball.sites.site.group import SiteGroup
    from highball.sites.site.session import Admission

    with tempfile.TemporaryDirectory(prefix="highball-site-") as model_folder:
        description = fetch_description(invite, site.give_up_after, cache, Path(model_folder), has_leader)
        if description.finished:
            log.info("This run has already finished.")
            return
        folder = run_folder(cache, description.run)
        wanted = site.name or socket.gethostname()[:MAX_NAME_LENGTH] or "site"
        with claimed_name(folder, wanted) as name:
            config = _site_config(parsed, description, model_folder, site.name or name)
            has_fixed_batch = bool(parsed.batch_size or parsed.gradient_accumulate_step)
            admission = Admission(
                invite, description, folder, name, machine_token(folder), site.give_up_after, has_fixed_batch
            )
            launch(Job(config, group=partial(SiteGroup, admission)), own_ranks(parsed.ranks, config.layout))


def _site_config(parsed: argparse.Namespace, description: pb.Description, model_folder: str, name: str) -> Config:
    from highball.sites.site.description import with_host_settings

    has_tokenizer = description.HasField("tokenizer")
    settings = with_host_settings(parsed, description)
    vars(settings).update(model_name=model_folder, load_pretrained_model="false")
    if not has_tokenizer:
        if parsed.task_name:
            raise UsageError("--task-name needs the run's tokenizer, but the host's has no tokenizer.json to send.")
        settings.tokenizer_name = "bytes"
    config = build_config(settings, os.environ)
    # Sites must differ in their dropout, and in the order of their own data.
    config = config.replace(seed=int(digest_of_json([config.data.seed, name])[:7], 16))
    config = dataclasses.replace(config, environment=dataclasses.replace(config.environment, wandb_wanted=False))
    return config if any(getattr(parsed, flag) for flag in _LAYOUT_FLAGS) else _on_all_gpus(config, parsed)


def _on_all_gpus(config: Config, parsed: argparse.Namespace) -> Config:
    """Use one replica on each GPU if that fits, and otherwise the fastest layout that does."""
    import torch

    from highball.training.plan.config import PlanConfig
    from highball.training.plan.estimate import best_layout, fits

    gpus = 0 if config.layout.use_cuda is False else torch.cuda.device_count()
    if not gpus:
        return config
    memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(gpus))
    limited = (
        config if parsed.device_memory else config.replace(device_memory=f"{int(_USABLE_MEMORY * memory / 1e6)}MB")
    )
    sizes = model_sizes_of(limited)
    if fits(sizes, limited.replace(data_group_size=gpus)):
        return config.replace(data_group_size=gpus)
    given = {name for name, value in vars(parsed).items() if value is not None}
    layout = best_layout(sizes, limited, PlanConfig(devices=gpus), given)
    if layout is None:
        raise UsageError(
            "The model does not fit this machine's GPUs in any layout. Pass --use-cuda false to use its CPU."
        )
    return config.replace(**layout)
