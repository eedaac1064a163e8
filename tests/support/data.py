import functools
import os
from pathlib import Path

from highball.tasks.config import DataConfig
from highball.tasks.data import DataOpener
from highball.tasks.tokenizer import Tokenizer

tokenizer_named = functools.cache(Tokenizer)


def opener(task, tokenizer="bytes", cache=None, **settings):
    config = DataConfig(task_name=str(task), **{"seq_length": 2, "shuffle": False, **settings})
    return DataOpener(config, tokenizer_named(str(tokenizer)), cache or Path(os.environ["HIGHBALL_CACHE"]), 60)


def all_tokens(task, **settings):
    return opener(task, **settings).open(1).train.sources[0].cached.tokens.tolist()
