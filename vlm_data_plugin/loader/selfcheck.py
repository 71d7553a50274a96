"""Chooses how media is decoded. A faster method is used only after it has matched the host's output on a real row."""

import logging
from contextlib import closing

import PIL

from vlm_data_plugin.loader.prefetcher import Prefetcher
from vlm_data_plugin.log import announce, logger
from vlm_data_plugin.media import kernels
from vlm_data_plugin.media.resizing import pass_order
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.decoding_check import DecodingCheck, DecodingChoice
from vlm_data_plugin.types import Collate


def choose_decoding(dataset: LazyDataset, collate: Collate) -> None:
    """Runs the self-check and sets `dataset.encoder.decoding`, unless that attribute is already set.

    Every rank tests the same rows, and therefore makes the same choice.
    """
    encoder, wanted = dataset.encoder, dataset.config.decode
    if encoder.decoding:
        return
    if not encoder.faster_kinds:
        encoder.decoding = wanted
        return
    if kernels.compiled() and not pass_order():
        message = f"The compiled resize does not match Pillow {PIL.__version__}. Using Pillow's slower resize."
        announce(message, logging.WARNING)
    # The check runs in a worker, so that a row that crashes the decoder cannot end the rank.
    with closing(Prefetcher(dataset, DecodingCheck(dataset, collate), workers=1, name="Self-check")) as prefetcher:
        prefetcher.start([wanted])
        choice: DecodingChoice = prefetcher.take()
    encoder.decoding, encoder.untried_kinds = choice.decoding, choice.untried_kinds
    logger.debug(
        "Decoding is `%s`. The host decodes these kinds of media, because no row was found to test them: %s.",
        choice.decoding,
        sorted(choice.untried_kinds),
    )
    if choice.mismatch:
        instead = "exact decoding" if choice.decoding == "exact" else "the host's own decoding, which is slower"
        announce(f"{choice.mismatch} Using {instead}.", logging.WARNING)
