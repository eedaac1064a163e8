"""Continuing a text with a stored model."""

import numpy as np
import torch

from highball.common.errors import UsageError
from highball.modules.architecture import max_positions
from highball.modules.export import plain_model
from highball.training.model.part import ModelPart


def continuation(
    model: ModelPart, prompt: str, tokens: int, temperature: float, seed: int, chat: bool, device: torch.device
) -> str:
    """Through transformers' own `generate`. The prompt is not part of the result."""
    tokenizer = model.tokenizer
    if chat:
        if not tokenizer.hf.chat_template:
            raise UsageError("--chat needs a chat template, and this model's tokenizer has none.")
        turn = [{"role": "user", "content": prompt}]
        ids = list(tokenizer.hf.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"])
    else:
        ids = tokenizer.encode([prompt])[0].tolist() or [tokenizer.end]
    room = (max_positions(model.architecture) or len(ids) + tokens) - len(ids)
    if room < 1:
        raise UsageError(f"--prompt has {len(ids):,} tokens, but the model has only {len(ids) + room:,} positions.")
    plain = plain_model(model.stage.model, model.settings).to(device).eval()
    given = torch.tensor([ids], device=device)
    ends = {tokenizer.end, *np.ravel(model.stage.model.generation_config.eos_token_id or []).tolist()}
    torch.manual_seed(seed)
    with torch.no_grad():
        produced = plain.generate(
            given,
            attention_mask=torch.ones_like(given),
            max_new_tokens=min(tokens, room),
            eos_token_id=sorted(ends),
            pad_token_id=tokenizer.end,
            suppress_tokens=list(range(tokenizer.size, model.stage.head.linear.out_features)) or None,
            **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
        )
    return tokenizer.decode(
        np.array([token for token in produced[0, len(ids) :].tolist() if token not in ends], np.int64)
    )
