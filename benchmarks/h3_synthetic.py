"""The H3 paper's synthetic tasks: two layers of pure H3, width 32, scored on the last token of 500 unseen sequences."""

import argparse
import random
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks import common
from highball.modules.h3 import H3Config, H3ForCausalLM

TRAIN, TEST, BATCH = 5000, 500, 32


def induction_heads(generator: random.Random) -> list[int]:
    """30 tokens of 20 kinds, one of which is the marker; then the answer."""
    marker, tokens = 19, [generator.randrange(19) for _ in range(29)]
    place = generator.randrange(28)
    tokens[place] = marker
    return [*tokens, marker, tokens[place + 1]]


def associative_recall(generator: random.Random) -> list[int]:
    """10 pairs over 4 keys and 4 values, and a key seen before; then the answer."""
    values = [4 + generator.randrange(4) for _ in range(4)]
    keys = [generator.randrange(4) for _ in range(10)]
    return [token for key in (*keys, generator.choice(sorted(set(keys)))) for token in (key, values[key])]


def accuracy(task: Callable[[random.Random], list[int]], epochs: int, seed: int) -> float:
    generator, distinct = random.Random(seed), dict[tuple[int, ...], None]()
    while len(distinct) < TRAIN + TEST:
        distinct[tuple(task(generator))] = None
    train, test = torch.tensor(list(distinct)).split([TRAIN, TEST])
    torch.manual_seed(seed)
    model = H3ForCausalLM(H3Config(int(train.max()) + 1, 32, 2, attention_blocks=[], intermediate_size=128))
    slow = {getattr(module, name) for module in model.modules() for name in getattr(module, "max_learning_rates", ())}
    decayed = [parameter for parameter in model.parameters() if parameter.ndim >= 2 and parameter not in slow]
    others = [parameter for parameter in model.parameters() if parameter.ndim < 2 or parameter in slow]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 5e-4, fused=True)
    for epoch in range(1, epochs + 1):
        model.train()
        for batch in train[torch.randperm(TRAIN)].split(BATCH):
            F.cross_entropy(model(batch[:, :-1]).logits[:, -1], batch[:, -1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            right = 100 * float((model.eval()(test[:, :-1]).logits[:, -1].argmax(dim=1) == test[:, -1]).float().mean())
        if epoch % 10 == 0:
            print(f"{task.__name__}, epoch {epoch}: {right:.1f}%", file=sys.stderr)
    return right


def main() -> None:
    tasks = {task.__name__: task for task in (induction_heads, associative_recall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(tasks), default=list(tasks))
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    results = {name: accuracy(tasks[name], flags.epochs, flags.seed) for name in flags.tasks}
    common.print_targets([common.target_row(f"{name}, % right", [right], 97, False) for name, right in results.items()])


if __name__ == "__main__":
    main()
