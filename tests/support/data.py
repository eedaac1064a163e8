import functools
import os
from pathlib import Path

from highball.data.config import DataConfig
from highball.data.data import DataOpener
from highball.data.rules import DataRules, Reading
from highball.data.tokenizer import Tokenizer

tokenizer_named = functools.cache(Tokenizer)


def opener(task, tokenizer="bytes", cache=None, rules=None, **settings):
    config = DataConfig(task_name=str(task), **{"seq_length": 2, "shuffle": False, **settings})
    return DataOpener(
        Reading(config, tokenizer_named(str(tokenizer)), rules or DataRules()),
        cache or Path(os.environ["HIGHBALL_CACHE"]),
        60,
    )


def all_tokens(task, **settings):
    return opener(task, **settings).open(1).train.sources[0].cached.tokens.tolist()
