"""`highball data` shows how the training data is read, without training."""

import itertools
from collections.abc import Sequence

from highball.common.errors import UsageError
from highball.common.logs import escape_control_characters, print_logs
from highball.training.config.flags import Parser, build_config

_FLAGS = {
    "task_name",
    "model_name",
    "tokenizer_name",
    "seq_length",
    "text_field",
    "text_documents",
    "cache_dir",
    "timeout",
}


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser("highball data", description)
    parser.add_settings(_FLAGS)
    config = build_config(parser.parse(arguments))
    tokenizer_name = config.model.tokenizer_name or config.model.model_name
    if not config.data.task_name or not tokenizer_name:
        raise UsageError("Give the data with --task-name, and a tokenizer with --tokenizer-name or --model-name.")
    print_logs(results_on_stdout=True)
    from highball.data.data import DataOpener
    from highball.data.tokenizer import Tokenizer

    tokenizer = Tokenizer(tokenizer_name)
    previews = DataOpener(config.data, tokenizer, config.cache_folder, config.network.timeout).preview()
    for number, preview in enumerate(previews, start=1):
        stats = preview.stats
        sample = preview.first_sample
        if len(previews) > 1:
            print(f"source {number}, weight {preview.weight:g}")
        if preview.streamed:
            print("streamed: these figures are of its beginning only")
        print(f"documents: {stats.documents}\ntokens: {stats.tokens}\ncounted in the loss: {stats.counted}")
        if stats.samples:
            print(f"cut short: {stats.cut_short}\nleft out: {stats.left_out}")
        print(f"digest: {preview.digest}\nfirst sample{' (⟦…⟧ is not counted)' if not sample.counted.all() else ''}:")
        text = ""
        for in_loss, run in itertools.groupby(zip(*sample, strict=True), key=lambda pair: pair[1]):
            decoded = tokenizer.decode(token for token, _ in run)
            text += decoded if in_loss else f"⟦{decoded}⟧"
        print(escape_control_characters(text))
