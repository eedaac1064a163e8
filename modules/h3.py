"""H3 and its attention hybrid (Fu et al., "Hungry Hungry Hippos", ICLR 2023), as a transformers model.

With Q, K and V linear maps of the input, the H3 layer computes, for each channel,

    output = linear(Q × diagonal_ssm(shift_ssm(K) × V))

An exported model carries a copy of this file, so it imports only torch and transformers.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

SSM_MAX_LR = 1e-3


class H3Config(PreTrainedConfig):
    """The sizes of an H3 model. `attention_blocks` lists the blocks that use attention instead of an H3 layer.

    By default these are blocks 1 and 2 + depth/2, and each attention head is as close to 64 wide as the width allows.
    """

    model_type = "h3"

    def __init__(
        self,
        vocab_size: int = 50264,
        hidden_size: int = 768,
        num_hidden_layers: int = 12,
        num_attention_heads: int | None = None,
        attention_blocks: list[int] | None = None,
        intermediate_size: int | None = None,
        state_size: int = 64,
        embedding_dropout: float = 0.1,
        layer_norm_eps: float = 1e-5,
        initializer_range: float = 0.02,
        tie_word_embeddings: bool = True,
        **others: Any,
    ) -> None:
        if num_attention_heads is None:
            divisors = [heads for heads in range(1, hidden_size + 1) if hidden_size % heads == 0]
            num_attention_heads = min(divisors, key=lambda heads: abs(math.log(hidden_size / heads / 64)))
        if attention_blocks is None:
            attention_blocks = [block for block in (1, 2 + num_hidden_layers // 2) if block < num_hidden_layers]
        if hidden_size % num_attention_heads:
            raise ValueError(f"{num_attention_heads} heads do not divide a width of {hidden_size}.")
        if any(not 0 <= block < num_hidden_layers for block in attention_blocks):
            raise ValueError(f"attention is at {attention_blocks}, but the blocks are 0 to {num_hidden_layers - 1}.")
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.num_attention_heads = num_attention_heads
        self.attention_blocks = attention_blocks
        self.intermediate_size = intermediate_size or 4 * hidden_size
        self.state_size = state_size
        self.embedding_dropout = embedding_dropout
        self.layer_norm_eps = layer_norm_eps
        self.initializer_range = initializer_range
        self.tie_word_embeddings = tie_word_embeddings
        super().__init__(**others)


class StateSpace(nn.Module):
    """A causal convolution of each channel with a kernel that `kernel` builds, plus D times the input."""

    D: nn.Parameter
    max_learning_rates: dict[str, float]  # These parameters also take no weight decay.
    derived: Tensor | None = None  # A trainer may put `derive`'s result here, to share it among micro-batches.

    def kernel(self, length: int) -> Tensor:
        """Return the convolution kernel in fp32, as (channels, at most `length`)."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def derive(self, length: int) -> Tensor:
        """Return the spectrum of the kernel, D included, as (channels, length + 1, 2) real numbers."""
        with torch.autocast(self.D.device.type, enabled=False):
            spectrum = torch.fft.rfft(self.kernel(length), n=2 * length) + self.D.float()[:, None]
        return torch.view_as_real(spectrum)

    def forward(self, signal: Tensor) -> Tensor:
        """Convolve `signal`, which is (batch, channels, length).

        The FFT has twice the signal's length, which keeps its wrap-around out of the result.
        """
        length = signal.shape[-1]
        spectrum = torch.view_as_complex(self.derive(length) if self.derived is None else self.derived)
        return torch.fft.irfft(torch.fft.rfft(signal.float(), n=2 * length) * spectrum, n=2 * length)[..., :length]


class ShiftSSM(StateSpace):
    """A state-space model whose state is a delay line, which makes it a short convolution."""

    def __init__(self, channels: int, state_size: int) -> None:
        super().__init__()
        self.B = nn.Parameter(torch.empty(channels, state_size))
        self.C = nn.Parameter(torch.empty(channels, state_size))
        self.D = nn.Parameter(torch.empty(channels))
        self.max_learning_rates = {"B": SSM_MAX_LR}

    def reset_parameters(self) -> None:
        state_size = self.B.shape[1]
        init.copy_(self.B, torch.eye(1, state_size).expand_as(self.B))
        init.uniform_(self.C, -(state_size**-0.5), state_size**-0.5)
        init.normal_(self.D)

    def kernel(self, length: int) -> Tensor:
        """Return s[l] = Σⱼ B[j] C[j + l], the correlation of B and C."""
        size = 2 * self.B.shape[1]
        spectrum = torch.fft.rfft(self.C.float(), n=size) * torch.fft.rfft(self.B.float(), n=size).conj()
        return torch.fft.irfft(spectrum, n=size)[:, : min(length, size // 2)]


class DiagonalSSM(StateSpace):
    """A state-space model with a diagonal state matrix, whose complex modes are A = −exp(a) + iω.

    B and C hold their real and imaginary parts in their last dimension.
    """

    def __init__(self, channels: int, state_size: int) -> None:
        super().__init__()
        modes = state_size // 2
        self.a = nn.Parameter(torch.empty(channels, modes))
        self.omega = nn.Parameter(torch.empty(channels, modes))
        self.log_step = nn.Parameter(torch.empty(channels))
        self.B = nn.Parameter(torch.empty(channels, modes, 2))
        self.C = nn.Parameter(torch.empty(channels, modes, 2))
        self.D = nn.Parameter(torch.empty(channels))
        self.max_learning_rates = dict.fromkeys(("a", "omega", "log_step", "B"), SSM_MAX_LR)

    def reset_parameters(self) -> None:
        init.constant_(self.a, math.log(0.5))
        init.copy_(self.omega, (math.pi * torch.arange(self.omega.shape[1])).expand_as(self.omega))
        init.uniform_(self.log_step, math.log(0.001), math.log(0.1))
        init.copy_(self.B, torch.tensor([1.0, 0.0]).expand_as(self.B))
        init.normal_(self.C, std=0.5**0.5)
        init.normal_(self.D)

    def kernel(self, length: int) -> Tensor:
        """Return κ[l] = 2 Re Σ C B̄ Āˡ, where Ā and B̄ are the bilinear discretizations of A and B.

        Writing l = row × width + column makes this a product of two small matrices. A table of every power would take
        channels × modes × length numbers.
        """
        step = self.log_step.float().exp()[:, None]
        half = step * torch.complex(-self.a.float().exp(), self.omega.float()) / 2
        b, c = (torch.complex(*parts.float().unbind(-1)) for parts in (self.B, self.C))
        log_a = torch.log((1 + half) / (1 - half))
        width = math.isqrt(length - 1) + 1
        counter = torch.arange(width, device=step.device)
        rows = (c * step * b / (1 - half))[:, None, :] * torch.exp(log_a[:, None, :] * (counter * width)[:, None])
        columns = torch.exp(log_a[:, :, None] * counter)
        # In fp64 on a GPU, where fp32 may mean TF32.
        rows, columns = (part.to(torch.complex128) if part.is_cuda else part for part in (rows, columns))
        return 2 * (rows.real @ columns.real - rows.imag @ columns.imag).flatten(1)[:, :length].float()


def _residual_projection(inputs: int, outputs: int) -> nn.Linear:
    """Return a linear layer that adds to the residual stream. Its initial weights shrink with the model's depth."""
    linear: Any = nn.Linear(inputs, outputs)
    linear.depth_scaled_init = True
    return linear


class H3Mixer(nn.Module):
    """The H3 layer. `hidden` is (batch, length, width), and `not_padding` is a boolean (batch, length)."""

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.shift = ShiftSSM(width, config.state_size)
        self.diagonal = DiagonalSSM(width, config.state_size)

    def forward(self, hidden: Tensor, not_padding: Tensor | None) -> Tensor:
        q = self.q_proj(hidden)
        k = self.k_proj(hidden)
        v = self.v_proj(hidden)
        if not_padding is not None:
            k = k * not_padding[..., None]
            v = v * not_padding[..., None]
        memory = self.diagonal(self.shift(k.mT) * v.mT)
        return self.out_proj((q * memory.mT).to(q.dtype))


class Attention(nn.Module):
    """Causal self-attention, with the same arguments as `H3Mixer`. A padding token attends to itself."""

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, width) for _ in range(3))
        self.out_proj = _residual_projection(width, width)

    def forward(self, hidden: Tensor, not_padding: Tensor | None) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2) for project in projections)
        visible = None
        if not_padding is not None:
            itself = torch.eye(hidden.shape[1], dtype=torch.bool, device=hidden.device)
            visible = (not_padding[:, None, None, :] | itself).tril()
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, is_causal=visible is None)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class H3Block(nn.Module):
    """A pre-norm block: an H3 layer or attention, and then an MLP."""

    def __init__(self, config: H3Config, attention: bool) -> None:
        super().__init__()
        self.mixer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mixer = Attention(config) if attention else H3Mixer(config)
        self.mlp_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _residual_projection(config.intermediate_size, config.hidden_size)

    def forward(self, residual: Tensor, not_padding: Tensor | None = None) -> Tensor:
        """The residual stream stays in fp32, whatever the weights' type."""
        dtype = self.mixer_norm.weight.dtype
        residual = residual + self.mixer(self.mixer_norm(residual.to(dtype)), not_padding)
        expanded = self.up_proj(self.mlp_norm(residual.to(dtype)))
        return residual + self.down_proj(F.gelu(expanded, approximate="tanh"))


class H3PreTrainedModel(PreTrainedModel):
    config_class = H3Config
    base_model_prefix = "model"
    _no_split_modules = ["H3Block"]  # noqa: RUF012

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, StateSpace):
            module.reset_parameters()
            return
        super()._init_weights(module)
        if getattr(module, "depth_scaled_init", False):
            deviation = self.config.initializer_range / math.sqrt(2 * self.config.num_hidden_layers)
            init.normal_(module.weight, std=deviation)


class H3Model(H3PreTrainedModel):
    """The embeddings, the blocks and the final norm. There are no position embeddings."""

    def __init__(self, config: H3Config) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.dropout = nn.Dropout(config.embedding_dropout)
        blocks = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(H3Block(config, block in config.attention_blocks) for block in blocks)
        self.norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> BaseModelOutput:
        not_padding = None if attention_mask is None else attention_mask.bool()
        residual = self.dropout(self.embed_tokens(input_ids)).float()
        for layer in self.layers:
            residual = layer(residual, not_padding)
        return BaseModelOutput(last_hidden_state=self.norm(residual.to(self.norm.weight.dtype)))


class H3ForCausalLM(H3PreTrainedModel, GenerationMixin):
    """An `H3Model` with a language-modelling head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: H3Config) -> None:
        super().__init__(config)
        self.model = H3Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **_: Any
    ) -> CausalLMOutput:
        logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
        loss = None
        if labels is not None:
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Tensor | None]:
        """There is no cache: each new token reads the whole sequence again."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}


H3Config.register_for_auto_class()
H3ForCausalLM.register_for_auto_class("AutoModelForCausalLM")
