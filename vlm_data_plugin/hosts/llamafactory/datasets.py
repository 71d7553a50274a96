"""Converts LLaMA-Factory's dataset options to a `DataSpec`. Each option keeps the meaning that it has in stock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from llamafactory.data import Template, loader
from llamafactory.data.parser import DatasetAttr
from llamafactory.hparams import DataArguments, ModelArguments, TrainingArguments
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vlm_data_plugin.errors import StreamError
from vlm_data_plugin.hosts.llamafactory.arguments import Request
from vlm_data_plugin.hosts.llamafactory.encoder import TemplateEncoder
from vlm_data_plugin.hosts.llamafactory.kto import KtoEncoder
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.rows import ConverterReader, Samples
from vlm_data_plugin.hosts.llamafactory.settings import require_mapped_columns, review_entry
from vlm_data_plugin.hosts.llamafactory.sources import list_files, open_in_place, open_table
from vlm_data_plugin.hosts.per_dataset import options_by_dataset
from vlm_data_plugin.hosts.spec import DataSpec
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.media.frame_cache import FrameCache
from vlm_data_plugin.protocols import Source
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.sampling.permutation import derive_key
from vlm_data_plugin.sampling.phases import Strategy, apportion
from vlm_data_plugin.sampling.subset import Subset
from vlm_data_plugin.storage.cache import Cache

_STRATEGIES: dict[str, Strategy] = {
    "concat": "concat",
    "interleave_under": "under",
    "interleave_over": "over",
    "interleave_once": "once",
}


@dataclass(frozen=True)
class Describer:
    """Builds the `DataSpec` of one run from the host's parsed arguments."""

    request: Request
    model_args: ModelArguments
    data_args: DataArguments
    training_args: TrainingArguments
    template: Template
    stage: str  # the host's data stage: "sft", "kto", or "rm" for preference pairs (also in DPO)

    def describe(self, tokenizer: PreTrainedTokenizerBase, processor: ProcessorMixin | None) -> DataSpec:
        """Opens the run's sources, creates its encoders, and returns its `DataSpec`. No media file is decoded.

        Raises:
            StreamError: If a setting is invalid, or a dataset cannot be opened or fails the start-up checks.
        """
        data_args = self.data_args
        if data_args.mix_strategy not in _STRATEGIES:
            raise StreamError(f"mix_strategy cannot be {data_args.mix_strategy!r}. Use {', '.join(_STRATEGIES)}.")
        training, evaluation = self._components(data_args.dataset), self._components(data_args.eval_dataset)
        args, config = self.training_args, self.request.config
        encoder_class = KtoEncoder if self.stage == "kto" else TemplateEncoder
        encoder = encoder_class(self.template, tokenizer, processor, data_args, self.stage, FrameCache.of(config))
        return DataSpec(
            training=training,
            evaluation=evaluation,
            count_held_out=self._validation_counts if self._holds_out else None,
            encoder=encoder,
            evaluation_encoder=encoder.for_generation() if args.predict_with_generate else encoder,
            config=config,
            seed=args.seed if args.data_seed is None else args.data_seed,
            evaluation_seed=args.seed,
            shuffle=self.request.shuffle and getattr(args, "train_sampling_strategy", "") != "sequential",
            strategy=_STRATEGIES[data_args.mix_strategy],
            weights=data_args.interleave_probs,
            evaluates_apart=bool(data_args.eval_on_each_dataset and data_args.eval_dataset),
        )

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.request.config.cache_dir, self.request.config.cache_bytes)

    @cached_property
    def _options(self) -> dict[str, dict[str, Any]]:
        """The options from `per_dataset`, by dataset name."""
        names = [*(self.data_args.dataset or ()), *(self.data_args.eval_dataset or ())]
        return options_by_dataset(self.request.config, {name: [name] for name in names})

    @property
    def _holds_out(self) -> bool:
        return bool(self.data_args.val_size > 1e-6)

    def _validation_counts(self, components: Sequence[MixtureComponent]) -> Sequence[int]:
        """Returns how many rows to hold out of each dataset. A `val_size` above 1 is a count, and otherwise a share."""
        sizes = [component.subset.distinct for component in components]
        val_size = self.data_args.val_size
        total = int(val_size) if val_size > 1 else math.ceil(val_size * sum(sizes))
        return apportion(total, sizes) if any(sizes) else sizes

    def _components(self, names: Sequence[str] | None) -> list[MixtureComponent]:
        with Patches.READ_ENTRY.wrapped(review_entry):
            entries = loader.get_dataset_list(names, self.data_args.dataset_dir) if names else []
        # Stock keeps its datasets in a dictionary, so a name that is listed twice counts once.
        by_name = dict(zip(names or [], entries, strict=True))
        return [self._component(name, attributes) for name, attributes in by_name.items()]

    def _component(self, name: str, attributes: DatasetAttr) -> MixtureComponent:
        if attributes.ranking != (self.stage == "rm"):
            raise StreamError(
                f"{name} has `ranking: {str(attributes.ranking).lower()}` in dataset_info.json, which does not match "
                "`stage`. The stages dpo and rm need preference pairs (`ranking: true`), but no other stage does."
            )
        if bool(attributes.kto_tag) != (self.stage == "kto"):
            raise StreamError(
                f"{name} has {'a' if attributes.kto_tag else 'no'} `kto_tag` in dataset_info.json, which does not "
                "match `stage`. That column marks answers as good or bad, which only the stage kto learns from."
            )
        entries, is_folder = list_files(attributes, self.data_args.dataset_dir)
        source = open_in_place(name, attributes, self.data_args.dataset_dir, entries, self._cache)
        if source is None:
            source = open_table(
                name, attributes, self.model_args, self.data_args, self.training_args, self.request.streaming
            )
        finder = MediaFinder(self._cache)
        reading = attributes, self.data_args, finder, self.template
        component = MixtureComponent(
            name,
            source,
            ConverterReader(*reading, self.request.config.overridden(self._options[name])),
            self._subset(source, attributes),
            self._options[name],
            entries,
            is_folder,
            select=partial(self._subset, attributes=attributes),
            sample_format=Samples(*reading),
            witnesses=finder.witnesses,
        ).with_functions(self.request.config)
        if self.request.spot_checks:
            require_mapped_columns(name, attributes, component.sample_records())
            component.require_media(self.request.config, "Set media_dir to the folder that the paths start from.")
        return component

    def _subset(self, source: Source, attributes: DatasetAttr) -> Subset:
        """Returns the rows of `source` that the run uses, according to `num_samples` and `max_samples`."""
        rows = len(source)
        key = derive_key(self.training_args.seed, "selection")
        most = math.inf if self.data_args.max_samples is None else self.data_args.max_samples
        if attributes.num_samples is not None:
            return Subset.of(rows, key).sample(int(min(attributes.num_samples, most)))
        is_drawn = self._holds_out and self.request.shuffle
        return Subset.of(int(min(rows, most)), key if is_drawn else None)
