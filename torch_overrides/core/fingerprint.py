"""Tell whether tensors have changed, without keeping a copy of them."""

from __future__ import annotations

import torch

_COLUMNS = 509  # a prime, so that swapping rows of a matrix moves values between columns
_WORD_BYTES = 8


class Fingerprint:
    """Each tensor's bits, laid out in rows and summed by column; a small tensor's as they are.

    Version counters do not suffice, since writes through ``.data`` leave them as they are.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._views = [_split(tensor) for tensor in tensors]
        self._taken, self._sizes = _read(self._views)

    def let_go(self) -> None:
        """Stop holding the tensors' memory; ``changed`` must then be given them."""
        self._views = []

    def changed(self, tensors: list[torch.Tensor] | None = None) -> set[int]:
        """Return the positions of the tensors that differ now."""
        now, sizes = _read(self._views if tensors is None else list(map(_split, tensors)))
        if sizes != self._sizes or now.device != self._taken.device:
            return set(range(len(sizes)))
        if torch.equal(now, self._taken):
            return set()
        pairs = enumerate(zip(now.split(sizes), self._taken.split(sizes)))
        return {at for at, (new, old) in pairs if not torch.equal(new, old)}


def _split(tensor: torch.Tensor) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """Return the bulk as rows of whole words, and the bytes before and after it."""
    raw = tensor.detach().view(-1).view(torch.uint8)
    start = -raw.storage_offset() % _WORD_BYTES
    size = max(0, raw.numel() - start) // (_COLUMNS * _WORD_BYTES) * _COLUMNS * _WORD_BYTES
    if size == 0:
        return None, [raw]
    rows = raw[start : start + size].view(torch.int64).view(-1, _COLUMNS)
    return rows, [raw[:start], raw[start + size :]] if size < raw.numel() else []


def _read(
    views: list[tuple[torch.Tensor | None, list[torch.Tensor]]],
) -> tuple[torch.Tensor, list[int]]:
    pieces, sizes = [], []
    for rows, rest in views:
        own = rest if rows is None else [rows.sum(0).view(torch.uint8), *rest]
        pieces += own
        sizes.append(sum(map(torch.Tensor.numel, own)))
    return torch.cat(pieces) if pieces else torch.empty(0), sizes
