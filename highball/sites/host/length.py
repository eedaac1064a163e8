"""From --total-steps, --epochs or --total-tokens to the work that a host's run plans."""

import json
import math
from typing import Any

from highball.comm.rpc import sites_pb2 as pb
from highball.common.digests import digest_of_json
from highball.common.errors import UsageError
from highball.data.data import Data
from highball.sites.config import HostConfig
from highball.sites.host.ledger import Ledger
from highball.sites.host.migrations import with_length_of_version_1
from highball.sites.host.rules import Epochs
from highball.sites.ranges import FIRST_OWN
from highball.training.config.run_config import Config
from highball.training.config.sections import LENGTH_FLAGS
from highball.training.run_data import planned_sequences

_MOST_STEPS = 1 << 40


def length_flags(config: Config) -> dict[str, Any]:
    return {name: getattr(config.batch, name) for name in LENGTH_FLAGS if getattr(config.batch, name)}


def with_stored_length(config: Config, host: HostConfig, data: Data, stored: pb.StoredRun) -> Config:
    """A resume that gives no length keeps the last that was given."""
    if length_flags(config):
        return config
    if stored.length:
        return config.replace(**json.loads(stored.length))
    return with_length_of_version_1(config, host, data, stored)


def length_of(config: Config, host: HostConfig, data: Data, ledger: Ledger | None = None) -> pb.Length:
    """A new run has no `ledger` yet. A run that is past the length given ends at the step that it has reached."""
    steps = config.batch.total_steps or math.ceil(planned_sequences(config, data) / _lockstep_batch(config, host))
    if steps > _MOST_STEPS or steps * config.sequences_per_update >= FIRST_OWN:
        raise UsageError(f"{config.batch.length_flag} makes {steps:,} steps, but a host's limit is {_MOST_STEPS:,}.")
    length = pb.Length(total_steps=max(steps, ledger.step if ledger else 0), batch=config.sequences_per_update)
    if config.batch.total_steps or (host.lockstep and config.batch.total_tokens) or ledger is None:
        return length
    length.sequences = max(0, planned_sequences(config, data) - ledger.earlier_host_tokens // config.data.seq_length)
    per_step = _lockstep_batch(config, host) if host.lockstep else length.batch
    length.digest = digest_of_json([length.sequences, per_step])
    if ledger.plan.length.digest == length.digest:
        length.total_steps = ledger.plan.length.total_steps
    else:
        length.total_steps = max(1, ledger.step + math.ceil(ledger.missing(length).size / per_step))
    return length


def epochs_of(config: Config, data: Data, ledger: Ledger) -> Epochs:
    seq_length = config.data.seq_length
    return Epochs((data.tokens_per_epoch or 0) // seq_length, ledger.earlier_host_tokens // seq_length)


def own_epochs_of(config: Config, host: HostConfig, data: Data) -> float:
    """Under --total-tokens, a site's own data is seen as often as the host's, but at least once."""
    if host.lockstep:
        return 0.0
    if config.batch.total_tokens and data.tokens_per_epoch:
        return max(1.0, config.batch.total_tokens / data.tokens_per_epoch)
    return config.batch.epochs or 1.0


def _lockstep_batch(config: Config, host: HostConfig) -> int:
    """Return the sequences in an update, if each of --min-sites takes the host's batch."""
    return config.sequences_per_update * host.min_sites
