"""Print flags.md from the config dataclasses."""

from highball.cli.export import ExportConfig
from highball.cli.sample import SampleConfig
from highball.comm.rpc.caps import TrafficCaps
from highball.common.settings import flag_name
from highball.sites.config import HostConfig, SiteConfig
from highball.sites.planning.config import SitePlanConfig
from highball.training.config.flags import describe, placeholder, sections, typed_fields
from highball.training.plan.config import PlanConfig

print("""# Flags

These are the flags of `highball train` and `dist_lm_train.py`; `make docs` writes this page from the code.
`highball train` also takes [`--ranks`](launching.md). Other commands add those from [Host](#host) on.
`highball COMMAND --help` lists all that one command takes.

- A boolean takes `true` or `false`, and a bare one means true. The last of a repeated flag wins, except that each
  `--sample-prompt` counts.
- A whole number may end in k, M or B, as in `20B`.
- `train` and `host` [choose](defaults.md) some defaults for the job. Other commands take the value after "chosen, or".
- A flag wins over [`--config`](launching.md#flags-in-a-file), and that over a variable such as `$QUANT_BITS`.
- Steps are iterations of `--batch-size` sequences, unless a flag says updates. A count that falls inside an
  accumulation rounds up.
- Flags marked \\* may differ between ranks. Those marked † may differ between replicas, except under `zero2` and
  `zero3`. All others are compared before training.
- The exit status is 0 when done, 2 for bad flags or input, and 1 otherwise, also after a stop by a signal.""")
others = (HostConfig, SiteConfig, TrafficCaps, PlanConfig, SitePlanConfig, ExportConfig, SampleConfig)
for section in (*sections().values(), *others):
    print(f"\n## {section.__doc__}\n\n| flag | meaning | default |\n| --- | --- | --- |")
    for item, kind in typed_fields(section):
        value = placeholder(item, kind).replace("|", "\\|")
        details = item.metadata["flag"]
        mark = " \\*" if details.per_rank else " †" if details.per_replica else ""
        meaning = describe(item).replace("chosen for the job by `train` and `host`, and else", "chosen, or")
        meaning, _, variable = meaning.partition(" Variable: ")
        meaning, _, default = meaning.partition(" Default: ")
        names = f"`{flag_name(item.name)} {value}`{mark}" + (f" `${variable.rstrip('.')}`" if variable else "")
        print(f"| {names} | {meaning} | {default.removesuffix('.')} |")
