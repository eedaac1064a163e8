"""What a run keeps of the folder or Hub repository that its model came from, so that an export can be like it.

A checkpoint holds that under source/DIGEST/: the source's small files, its README.md cut to the metadata that a new
card takes over, and in weights.json the file, type and shape of each tensor, or null if they could not be read.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from highball.common.digests import digest
from highball.common.errors import UsageError
from highball.data.tokenizer import Tokenizer
from highball.modules.architecture import has_own_files
from highball.modules.cocktail_files import is_layer_folder
from highball.modules.config import ModelConfig
from highball.modules.weight_files import StoredWeight, open_hub_files, read_files
from highball.training.model.source_card import CARD, reduced_card
from highball.training.model.tokenizer_files import read_tokenizer_files

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# An export gets published, and a model's folder may also hold data or secrets. So only known files are taken.
MODEL_FILES = (CONFIG, GENERATION_CONFIG, "*processor_config.json", "LICEN[CS]E*", "NOTICE*", "USE_POLICY*", CARD)
_FOLDER = "source"
WEIGHTS_FILE = "weights.json"


@dataclass(frozen=True)
class Source:
    """The source's small files, by name, and the description of each tensor in its weight files, by key.

    `weights` is empty for random weights and for CocktailSGD's files. `lacks_weights` says that it is empty only
    because the weight files could not be read.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    weights: dict[str, StoredWeight] = field(default_factory=dict)
    lacks_weights: bool = False

    def stored(self) -> dict[str, bytes]:
        """Return the files that stand for this in a checkpoint.

        The ranks' copies of the source may differ, and a stage knows the types only in the weight files that it has
        downloaded. A checkpoint has one content for each name, so the names include a digest.
        """
        files = self.files | {WEIGHTS_FILE: json.dumps(None if self.lacks_weights else self.weights).encode()}
        return {f"{_FOLDER}/{digest(data)}/{name}": data for name, data in files.items()}

    @classmethod
    def from_stored(cls, files: Mapping[str, bytes]) -> "Source":
        """Gather it from a checkpoint's files. Those of earlier releases hold only a processor's."""
        source = cls()
        lacks_weights = False
        for name, data in files.items():
            path = PurePosixPath(name)
            if path.name == WEIGHTS_FILE:
                described = json.loads(data)
                lacks_weights = lacks_weights or described is None
                for key, values in (described or {}).items():
                    if key not in source.weights or not source.weights[key].dtype:
                        source.weights[key] = StoredWeight(*values)
            elif path.is_relative_to(_FOLDER) or name.endswith("processor_config.json"):
                source.files.setdefault(path.name, data)
        return replace(source, lacks_weights=lacks_weights and not source.weights)


def read_source(settings: ModelConfig, tokenizer: Tokenizer | None, known: Source) -> Source:
    """Read the source that `settings` names, and the files of `tokenizer`. Weights that are `known` are not read."""
    files = read_tokenizer_files(tokenizer, settings) if tokenizer else {}
    if not has_own_files(settings):
        return Source(files)
    name = str(settings.model_name)
    revision = settings.model_revision
    files |= read_files(name, MODEL_FILES, revision)
    if CARD in files:
        files[CARD] = reduced_card(files[CARD])
    if any(b'"auto_map"' in data for file, data in files.items() if file.endswith("config.json")):
        files |= read_files(name, ["*.py"], revision)  # Other programs may run this code. Highball never does.
    if known.weights or not settings.load_pretrained_model or is_layer_folder(name):
        return Source(files, known.weights)
    try:
        return Source(files, open_hub_files(name, revision).describe())
    except UsageError:  # A resumed run needs no weight files.
        return Source(files, lacks_weights=True)
