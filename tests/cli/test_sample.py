import torch
from huggingface_hub import ModelCard

from tests.support.jobs import highball


def test_a_sample_is_the_exported_models_continuation_and_the_card_has_the_settings(job):
    job.run("--total-steps", 30, "--lora-rank", 2, "--weight-decay", 0.25).ok()
    prompt = torch.tensor([list(b"slow li")])
    tokens = job.exported_model().generate(
        prompt, max_new_tokens=9, do_sample=False, suppress_tokens=list(range(257, 264))
    )[0]
    sample = ["sample", "--checkpoint-path", job.checkpoints, "--prompt"]
    printed = highball(*sample, "slow li", "--temperature", 0, "--max-new-tokens", 9).ok().stdout
    assert printed == bytes(token for token in tokens.tolist() if token < 256).decode(errors="replace") + "\n"
    highball(*sample, "x" * 128).fails(2, "--prompt has 128 tokens")

    card = ModelCard.load(job.folder.glob("export-*").__next__() / "README.md")
    assert card.data.library_name == "transformers" and "30 updates on 1,920 tokens" in card.text
    assert "weight-decay: 0.25" in card.text and 'task-name: "text.jsonl"' in card.text
    assert str(job.folder.parent) not in card.content
