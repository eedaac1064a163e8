"""One of two ranks under torch.distributed.pipelining."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining
from transformers import AutoModelForCausalLM

from benchmarks import peer

# The stages of each rank.
PLACES = {
    "GPipe": [[0], [1]],
    "1F1B": [[0], [1]],
    "Interleaved1F1B": [[0, 2], [1, 3]],
    "ZBVZeroBubble": [[0, 3], [1, 2]],
}


class Part(nn.Module):
    def __init__(self, model: Any, stage: int, stages: int, autocast: torch.autocast) -> None:
        super().__init__()
        self.autocast = autocast
        each = len(model.model.layers) // stages
        self.layers = model.model.layers[stage * each : (stage + 1) * each]
        self.rotary = model.model.rotary_emb
        self.front = model.model.embed_tokens if stage == 0 else nn.Identity()
        self.back = nn.Sequential(model.model.norm, model.lm_head) if stage == stages - 1 else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        with self.autocast:
            hidden = self.front(inputs)
            angles = self.rotary(hidden, torch.arange(hidden.shape[1])[None])
            for layer in self.layers:
                hidden = layer(hidden, position_embeddings=angles)
            return self.back(hidden).float()


def loss_of(logits: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    parser = peer.parser_of(__doc__)
    parser.add_argument("--schedule", choices=list(PLACES), required=True)
    parser.add_argument("--micro-batches", type=int, default=4)
    flags = parser.parse_args()
    model = AutoModelForCausalLM.from_config(peer.join(flags))
    own = PLACES[flags.schedule][flags.rank]
    if flags.compile and flags.schedule != "ZBVZeroBubble":  # Its split backward cannot be compiled.
        for block in model.model.layers:
            block.compile(dynamic=False)
    count = 2 * len(own)
    parts = nn.ModuleList(Part(model, stage, count, peer.autocast(flags)) for stage in own)
    stages = [pipelining.PipelineStage(part, s, count, torch.device("cpu")) for part, s in zip(parts, own, strict=True)]
    schedule = getattr(pipelining, f"Schedule{flags.schedule}")(
        stages if count > 2 else stages[0], flags.micro_batches, loss_fn=loss_of
    )

    def backward(tokens: Tensor) -> float:
        schedule.step(*([tokens] if 0 in own else []), **({"target": tokens} if count - 1 in own else {}))
        return 0.0

    peer.train(parts, flags, backward, replica=0, replicas=1)


if __name__ == "__main__":
    main()
