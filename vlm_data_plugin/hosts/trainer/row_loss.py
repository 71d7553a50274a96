"""Finds the loss of each row in the model's cross-entropy, and gives each row its own weight there.

A model computes its loss itself, in ways that differ between architectures. But every way ends in one call of PyTorch's
`cross_entropy`, whose targets keep the order of the rows. So that call is wrapped while the model runs. The wrapper
keeps the same large tensors for the backward pass as the plain call does, and leaves its results on the device.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.types import IGNORED_LABEL, BatchRow, LoadedBatch


class RowLoss:
    """The loss of each row of one micro-batch.

    Attributes:
        rows: The rows, in the order of their tokens. A row without labels for its tokens, as in classification, is
            expected to have one target.
        has_run: Whether the model's loss has been computed.
    """

    def __init__(self, rows: Sequence[BatchRow]) -> None:
        self.rows = rows if any(row.labels for row in rows) else [row._replace(labels=1) for row in rows]
        self.has_run = False
        self._calls = 0
        self._found: torch.Tensor | None = None  # the summed loss of each row, followed by the number of targets

    @property
    def has_weights(self) -> bool:
        """Whether the rows have weights that the loss must apply."""
        return any(row.weight for row in self.rows)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the loss of each row, if the block calls `cross_entropy` once.

        If the rows have weights, a mean over the labels becomes a sum in which each label has the weight of its row.
        Otherwise the loss and its gradient stay the same, bit for bit.

        Raises:
            StreamError: If the rows have weights, and the model does not compute one cross-entropy.
        """
        with TransformersPatches.CROSS_ENTROPY.wrapped(self._cross_entropy):
            yield
        self.has_run = True
        if self._calls != 1:
            self._found = None
            if self.has_weights:
                raise _unknown_loss(f"calls cross_entropy {self._calls} times")

    def sums(self) -> list[float] | None:
        """Returns the summed loss of each row, or None if that is not known. This waits for the device.

        Raises:
            StreamError: If the rows have weights, and the model's loss had other labels than the rows have.
        """
        if self._found is None:
            return None
        *sums, targets = self._found.tolist()
        labels = sum(row.labels for row in self.rows)
        if targets != labels and self.has_weights:
            raise _unknown_loss(f"has {targets:,.0f} labels in its loss, where the batch has {labels:,}")
        return sums if targets == labels else None

    def _cross_entropy(self, stock: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
        self._calls += 1
        given = {key: value for key, value in options.items() if value is not None}
        reduction, ignored = given.pop("reduction", "mean"), given.pop("ignore_index", IGNORED_LABEL)
        if self._calls > 1 or len(args) != 2 or args[1].is_floating_point() or given.keys() - {"label_smoothing"}:
            self._calls += self._calls == 1 and self.has_weights  # no weights can be applied to such a call
            return stock(*args, **options)
        logits, target = args
        seen = (target.flatten() != ignored).cumsum(0)
        ends = torch.tensor(list(itertools.accumulate(row.labels for row in self.rows))[:-1], dtype=seen.dtype)
        row_of_each = torch.bucketize(seen, ends.to(seen.device, non_blocking=True))  # any row for an ignored target
        if reduction == "none":
            loss = losses = stock(logits, target, **options)
        elif reduction == "mean" and self.has_weights:  # a sum over the step does not depend on the grouping
            losses = stock(logits, target, **options | {"reduction": "none"})
            weights = torch.tensor([row.weight for row in self.rows]).to(losses.device, non_blocking=True)
            loss = (losses.flatten() * weights[row_of_each]).sum()
        elif logits.dtype == torch.float32 and logits.dim() == 2 and not given.get("label_smoothing"):
            # These two calls are what `cross_entropy` does, so the costly softmax is computed only once.
            log_probabilities = functional.log_softmax(logits, 1)
            loss = functional.nll_loss(log_probabilities, target, ignore_index=ignored, reduction=reduction)
            losses = functional.nll_loss(log_probabilities.detach(), target, ignore_index=ignored, reduction="none")
        else:  # the temporary tensors of the first call are freed before the second call needs that memory
            losses = stock(logits.detach(), target, **options | {"reduction": "none"})
            loss = stock(logits, target, **options)
        sums = torch.zeros(len(self.rows), device=seen.device).index_add_(
            0, row_of_each, losses.detach().flatten().float()
        )
        self._found = torch.cat([sums, seen[-1:].float()]) if len(seen) else None
        return loss


def require_label_counts(loaded: LoadedBatch) -> None:
    """Raises StreamError if the collator has changed the number of labels in any row. The batch must be on the CPU."""
    if (loaded.batch["labels"][:, 1:] != IGNORED_LABEL).sum(1).tolist() != [row.labels for row in loaded.rows]:
        raise _unknown_loss("gets other labels than its rows have")


def _unknown_loss(evidence: str) -> StreamError:
    return StreamError(
        f"The model {evidence}, so rows cannot move between micro-batches without changing the gradient. "
        "Set the option balance to none."
    )
