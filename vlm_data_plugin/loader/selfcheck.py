"""Chooses how media is decoded. No faster way is trusted until it has matched the host's own on a real row."""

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
    """Sets it on the encoder, once. Every rank tries the same rows, and so comes to the same choice."""
    encoder, wanted = dataset.encoder, dataset.config.decode
    if encoder.decoding:
        return
    if not encoder.faster_kinds:
        encoder.decoding = wanted
        return
    if kernels.compiled() and not pass_order():
        message = f"The compiled resize does not match Pillow {PIL.__version__}. Using Pillow's own, which is slower."
        announce(message, logging.WARNING)
    # In a worker, where a row that crashes its decoder does no harm.
    with closing(Prefetcher(dataset, DecodingCheck(dataset, collate), workers=1, name="Self-check")) as prefetcher:
        prefetcher.start([wanted])
        choice: DecodingChoice = prefetcher.take()
    encoder.decoding, encoder.untried_kinds = choice.decoding, choice.untried_kinds
    logger.debug(
        "Decoding is `%s`. Untried, and so left to the host: %s.", choice.decoding, sorted(choice.untried_kinds)
    )
    if choice.mismatch:
        instead = "exact decoding" if choice.decoding == "exact" else "the host's own, slower path"
        announce(f"{choice.mismatch} Using {instead}.", logging.WARNING)
