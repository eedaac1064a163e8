"""Lets the first stage compute with a few rows of an embedding matrix that the last stage holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


class TiedMatrix:
    """A trained parameter that a model uses both before its first block and after its last.

    `is_only_looked_up` says that the first use is an embedding lookup, which needs only the rows of its tokens.
    """

    def __init__(self, model: nn.Module, parameter: nn.Parameter, is_only_looked_up: bool) -> None:
        self.parameter = parameter
        self.width = parameter[0].numel()
        head = model.get_output_embeddings()  # type: ignore[operator]
        self._users = [
            (module, name)
            for module in model.modules()
            for name, own in module.named_parameters(recurse=False)
            if own is parameter and module is not head
        ]
        self._is_only_looked_up = is_only_looked_up and all(isinstance(m, nn.Embedding) for m, _ in self._users)

    def row_ids(self, *tokens: Tensor) -> Tensor:
        """Return the ascending numbers of the rows that the first stage needs for these tokens."""
        if not self._is_only_looked_up:
            return torch.arange(len(self.parameter))
        return torch.cat([part.flatten() for part in tokens]).unique()

    @contextmanager
    def replaced_by(self, row_ids: Tensor, rows: Tensor) -> Iterator[nn.Parameter]:
        """Inside, the model reads `rows`, (len(row_ids), width). The yielded parameter collects their gradient."""
        substitute = nn.Parameter(rows.view(len(row_ids), *self.parameter.shape[1:]))
        with ExitStack() as undo:

            def set_for_now(module: nn.Module, name: str, value: object) -> None:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)

            for module, name in self._users:
                set_for_now(module, name, substitute)
                if isinstance(module, nn.Embedding):
                    set_for_now(module, "sparse", False)
                if self._is_only_looked_up:
                    lookup = _RowLookup(row_ids, module.padding_idx)  # type: ignore[arg-type]
                    set_for_now(module, "padding_idx", None)
                    undo.enter_context(module.register_forward_pre_hook(lookup.to_positions))
                    undo.enter_context(module.register_forward_hook(lookup.check))
            yield substitute


class _RowLookup:
    """Hooks that make an embedding module read a matrix which has only the rows `row_ids`."""

    def __init__(self, row_ids: Tensor, padding_id: int | None) -> None:
        self._row_ids = row_ids
        self._padding_id = padding_id
        self._tokens = self._positions = row_ids  # Of the lookup that is under way.

    def to_positions(self, module: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        self._tokens = args[0].contiguous()
        self._positions = torch.searchsorted(self._row_ids, self._tokens).clamp_(max=len(self._row_ids) - 1)
        return (self._positions,)

    def check(self, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        """A token that has no row gives NaN, so that it cannot pass unseen. The padding's row gets no gradient."""
        if self._padding_id is not None:
            output = torch.where((self._tokens == self._padding_id)[..., None], output.detach(), output)
        return output.masked_fill((self._row_ids[self._positions] != self._tokens)[..., None], torch.nan)
