"""Gives each row of a micro-batch its own weight in the model's cross-entropy loss.

A model computes its loss itself, in ways that differ between architectures. But every way ends in one call of PyTorch's
`cross_entropy`, whose targets keep the order of the rows. So that call is wrapped while the model runs. The wrapper
keeps the same large tensors for the backward pass as the plain call does, and never waits for the device.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.patches import TransformersPatches
from vlm_data_plugin.types import IGNORED_LABEL, LoadedBatch


class RowLoss:
    """Wraps the loss of one micro-batch at a time."""

    def __init__(self) -> None:
        self._has_checked = False

    @contextmanager
    def applied_to(self, loaded: LoadedBatch) -> Iterator[None]:
        """Makes a mean over the labels of `loaded` into a sum in which each label has the weight of its row.

        Raises:
            StreamError: If the model does not compute one cross-entropy over the labels of the batch.
        """
        calls = 0

        def cross_entropy(stock: Callable[..., torch.Tensor], logits: Any, target: Any, **options: Any) -> torch.Tensor:
            nonlocal calls
            calls += 1
            if options.get("reduction", "mean") != "mean":  # a sum over the step does not depend on the grouping
                return stock(logits, target, **options)
            losses = stock(logits, target, **options | {"reduction": "none"}).flatten()
            weights = torch.tensor([row.weight for row in loaded.rows]).to(losses.device, non_blocking=True)
            return (losses * weights[self._row_of_each(target.flatten(), loaded)]).sum()

        with TransformersPatches.CROSS_ENTROPY.wrapped(cross_entropy):
            yield
        if calls != 1:
            raise _unknown_loss(f"calls cross_entropy {calls} times")

    def _row_of_each(self, target: torch.Tensor, loaded: LoadedBatch) -> torch.Tensor:
        """Returns the index of the row that each target belongs to. For an ignored target, any index is returned."""
        ends = list(itertools.accumulate(row.labels for row in loaded.rows))
        seen = (target != IGNORED_LABEL).cumsum(0)
        if not self._has_checked and int(seen[-1]) != ends[-1]:  # only once, because this waits for the device
            raise _unknown_loss(f"has {int(seen[-1]):,} labels in its loss, where the batch has {ends[-1]:,}")
        self._has_checked = True
        return torch.bucketize(seen, torch.tensor(ends[:-1], dtype=seen.dtype).to(seen.device, non_blocking=True))


def require_label_counts(loaded: LoadedBatch) -> None:
    """Raises StreamError if the collator has changed the number of labels in any row. The batch must be on the CPU."""
    if (loaded.batch["labels"][:, 1:] != IGNORED_LABEL).sum(1).tolist() != [row.labels for row in loaded.rows]:
        raise _unknown_loss("gets other labels than its rows have")


def _unknown_loss(evidence: str) -> StreamError:
    return StreamError(
        f"The model {evidence}, so rows cannot move between micro-batches without changing the gradient. "
        "Set the option balance to none."
    )
