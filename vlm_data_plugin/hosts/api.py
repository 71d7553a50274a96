"""All that a host's adapter may import from the rest of the package. import-linter holds it to that.

An adapter gives the loader three things, whose contracts are in protocols.py:

    Source     records by their number. `Files` and `Table` are ready-made
    RowReader  a record as a `Row`, by the host's own converter
    Encoder    a row as model input, by the host's own template, never truncated

It joins each source and its reader in a `MixtureComponent`, and those and the encoder in a `LazyDataset`. Then it
calls `attach_with` on the host's trainer. docs/architecture.md has the steps.

This is no public API: it changes with the adapters. It imports torch and transformers, so code that a host loads in
every run must not import it. The adapter's table of patches takes `PatchTable` from patching.py for that reason.
"""

from vlm_data_plugin.config import PER_DATASET, YAML_PREFIX, Config, MediaLimits, read_config, suggest
from vlm_data_plugin.errors import (
    BadRow,
    MissingMedia,
    MissingPackage,
    Outage,
    OverlongRow,
    Reason,
    StreamError,
    UnclearPair,
    UnusableRow,
)
from vlm_data_plugin.fitting.placeholders import match_placeholders, reveal_placeholders
from vlm_data_plugin.hosts.differences import LLAMAFACTORY, SWIFT, Difference
from vlm_data_plugin.hosts.dry_run import DryRun
from vlm_data_plugin.hosts.feature_check import FeatureCheck, audio_window_of
from vlm_data_plugin.hosts.flags import Arguments, is_on, names_in, scan_flags, take
from vlm_data_plugin.hosts.grounding import grounds_in_pixels
from vlm_data_plugin.hosts.media_columns import ColumnCheck
from vlm_data_plugin.hosts.normalising import blank_tensor, normalising_late
from vlm_data_plugin.hosts.per_dataset import options_by_dataset
from vlm_data_plugin.hosts.records import (
    Columns,
    as_answer,
    as_text,
    clean_role,
    flatten_content,
    flatten_result,
    in_current_form,
    parse_tool_calls,
    read_media,
    without_gaps,
)
from vlm_data_plugin.hosts.settings import (
    ALREADY_TOKENIZED,
    HARDWARE_SETTINGS,
    MEGATRON,
    Settings,
    mention_workarounds,
    refuse,
    refuse_download,
    tensor_parallel_size,
    warn_of_unknown,
    why_not_stage,
)
from vlm_data_plugin.hosts.stock import Stock, StockRow
from vlm_data_plugin.hosts.trainer.attach import attach_with, replace_loaders
from vlm_data_plugin.hosts.trainer.earlier_runs import keep_split_of, refuse_stock_split, require_untrained_validation
from vlm_data_plugin.hosts.trainer.evaluation import Evaluation
from vlm_data_plugin.hosts.trainer.settings import balancing_of
from vlm_data_plugin.log import HIDDEN, announce, hide_secrets, logger, printable, show_messages
from vlm_data_plugin.media.audio import audio_delay, audio_seconds, decoded_to_wav, silence
from vlm_data_plugin.media.faults import blaming_the_file, blaming_the_row
from vlm_data_plugin.media.finding import MediaFinder, fetched, remotes_in
from vlm_data_plugin.media.frame_cache import NO_FRAME_CACHE, Draws, FrameCache, Frames, Unplannable
from vlm_data_plugin.media.images import (
    SizeOnly,
    as_configured,
    looks_different_in_stock,
    open_header,
    open_image,
    render_image,
)
from vlm_data_plugin.media.lazy_image import LazyImage
from vlm_data_plugin.media.render import as_path, probe, render_video
from vlm_data_plugin.media.video_reader import (
    FrameReader,
    SkimmingFailed,
    frame_rate,
    has_reliable_frame_count,
    open_video,
    rotation_of,
    starts_hidden,
)
from vlm_data_plugin.media.video_writer import in_common_codec, seekable, write_blank_video
from vlm_data_plugin.patching import assigned, require
from vlm_data_plugin.plan.moves import Balancing, Moves
from vlm_data_plugin.protocols import Encoder, RowReader, Source, image_bytes
from vlm_data_plugin.rows.component import MixtureComponent, hold_out
from vlm_data_plugin.rows.dataset import Holdout, LazyDataset, lazy_datasets
from vlm_data_plugin.sampling.mixture import Strategy, apportion
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.sources.files import Files, Slices, entries_at, files_at
from vlm_data_plugin.sources.folders import announce_unused_files, data_files, is_media, is_readable, plain_data_files
from vlm_data_plugin.sources.table import Table
from vlm_data_plugin.storage.cache import Cache
from vlm_data_plugin.storage.remote import is_url, redact
from vlm_data_plugin.storage.retries import with_retries
from vlm_data_plugin.storage.scratch import ScratchPath
from vlm_data_plugin.types import (
    IGNORED_LABEL,
    KINDS,
    SIDES,
    Batch,
    Collate,
    Decoding,
    Encoded,
    Features,
    ImageCell,
    Kind,
    Location,
    Media,
    MediaSource,
    Message,
    Outcome,
    Record,
    Row,
    Shape,
    Tokenized,
    describe,
    text_of,
)

# fmt: off
__all__ = [  # noqa: RUF022
    # The protocols, and what they pass
    "Encoder", "RowReader", "Source", "image_bytes", "Batch", "Collate", "Decoding", "Encoded",
    "Features", "ImageCell", "Kind", "Location", "Media", "MediaSource", "Message", "Record", "Row", "Shape",
    "Tokenized", "describe", "text_of", "IGNORED_LABEL", "KINDS", "SIDES", "BadRow", "MissingMedia", "OverlongRow",
    "Outage", "Reason", "StreamError", "UnusableRow",
    # Options, and accounting for the host's own settings
    "Config", "read_config", "suggest", "PER_DATASET", "YAML_PREFIX", "options_by_dataset", "Settings", "is_on",
    "mention_workarounds", "refuse", "refuse_download", "take", "tensor_parallel_size", "warn_of_unknown",
    "why_not_stage", "ALREADY_TOKENIZED", "HARDWARE_SETTINGS", "MEGATRON", "announce",
    "show_messages", "logger", "printable", "Arguments", "MediaLimits", "hide_secrets", "HIDDEN",
    # Opening sources
    "Files", "Slices", "entries_at", "files_at", "announce_unused_files", "data_files", "is_media",
    "is_readable", "plain_data_files", "Table", "Cache", "is_url", "redact", "with_retries", "ScratchPath",
    # Mixing them into a dataset
    "Strategy", "apportion", "derive_key", "Subset", "MixtureComponent", "hold_out",
    "Holdout", "LazyDataset", "lazy_datasets",
    # Reading a record into a row
    "Columns", "as_text", "flatten_content", "read_media", "without_gaps", "match_placeholders", "reveal_placeholders",
    "MediaFinder", "fetched", "remotes_in", "clean_role", "flatten_result", "parse_tool_calls", "ColumnCheck",
    "as_answer",
    "in_current_form", "names_in", "scan_flags", "UnclearPair", "audio_delay", "audio_seconds",
    # Encoding a row
    "blaming_the_file", "blaming_the_row", "MissingPackage", "SizeOnly", "looks_different_in_stock",
    "as_configured", "audio_window_of", "in_common_codec", "decoded_to_wav", "open_header",
    "open_image", "render_image", "LazyImage", "as_path", "probe", "render_video",
    "FrameReader", "frame_rate", "has_reliable_frame_count", "open_video", "starts_hidden", "seekable",
    "write_blank_video", "FeatureCheck", "normalising_late",
    "blank_tensor", "grounds_in_pixels",
    # Decoding a video once
    "FrameCache", "Frames", "NO_FRAME_CACHE", "Draws", "Unplannable", "SkimmingFailed", "rotation_of",
    # Stepping into the host
    "assigned", "require", "attach_with", "replace_loaders", "Evaluation", "Outcome", "Moves", "balancing_of",
    "Balancing", "keep_split_of", "refuse_stock_split", "require_untrained_validation", "silence",
    # For `check`, `preview` and `compare`
    "DryRun", "Stock", "StockRow", "Difference", "LLAMAFACTORY", "SWIFT",
]
# fmt: on
