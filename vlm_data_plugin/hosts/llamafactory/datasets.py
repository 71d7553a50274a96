"""LLaMA-Factory's dataset options, read with their stock meaning into lazy datasets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llamafactory.data import loader

from vlm_data_plugin.hosts.api import (
    KINDS,
    Cache,
    LazyDataset,
    MediaFinder,
    MixtureComponent,
    Source,
    Strategy,
    StreamError,
    Subset,
    apportion,
    derive_key,
    hold_out,
    options_by_dataset,
)
from vlm_data_plugin.hosts.llamafactory.arguments import Request
from vlm_data_plugin.hosts.llamafactory.encoder import TemplateEncoder
from vlm_data_plugin.hosts.llamafactory.patches import Patches
from vlm_data_plugin.hosts.llamafactory.rows import RowReader
from vlm_data_plugin.hosts.llamafactory.settings import review_entry
from vlm_data_plugin.hosts.llamafactory.sources import open_in_place, open_table

_STRATEGIES: dict[str, Strategy] = {
    "concat": "concat",
    "interleave_under": "under",
    "interleave_over": "over",
    "interleave_once": "once",
}


@dataclass(frozen=True)
class Datasets:
    request: Request
    model_args: Any
    data_args: Any
    training_args: Any
    template: Any
    stage: str  # "rm" for preference pairs

    def load(self, tokenizer: Any, processor: Any) -> dict[str, Any]:
        """What `get_dataset` returns."""
        data_args, config, seed = self.data_args, self.request.config, self.training_args.seed
        if data_args.mix_strategy not in _STRATEGIES:
            raise StreamError(f"mix_strategy cannot be {data_args.mix_strategy!r}. Use {', '.join(_STRATEGIES)}.")
        training, validation = self._parts(data_args.dataset), self._parts(data_args.eval_dataset)
        if self._is_split:
            training, validation = hold_out(training, self._validation_counts(training))

        encoder = TemplateEncoder(self.template, tokenizer, processor, data_args, self.stage)
        datasets: dict[str, Any] = {}
        if training:
            datasets["train_dataset"] = LazyDataset(
                training,
                encoder,
                config,
                seed=seed if self.training_args.data_seed is None else self.training_args.data_seed,
                shuffle=self.request.shuffle
                and getattr(self.training_args, "train_sampling_strategy", "") != "sequential",
                strategy=_STRATEGIES[data_args.mix_strategy],
                weights=data_args.interleave_probs,
            )
        if validation:
            encoder = encoder.for_generation() if self.training_args.predict_with_generate else encoder
            if data_args.eval_on_each_dataset and data_args.eval_dataset:
                datasets["eval_dataset"] = {p.name: LazyDataset([p], encoder, config, seed=seed) for p in validation}
            else:
                datasets["eval_dataset"] = LazyDataset(validation, encoder, config, seed=seed)
        return datasets

    @cached_property
    def _cache(self) -> Cache:
        return Cache(self.request.config.cache_dir, self.request.config.cache_bytes)

    @cached_property
    def _options(self) -> dict[str, dict[str, Any]]:
        names = [*(self.data_args.dataset or ()), *(self.data_args.eval_dataset or ())]
        return options_by_dataset(self.request.config, {name: [name] for name in names})

    @property
    def _is_split(self) -> bool:
        return bool(self.data_args.val_size > 1e-6)

    def _validation_counts(self, parts: Sequence[MixtureComponent]) -> Sequence[int]:
        sizes, share = [part.subset.distinct for part in parts], self.data_args.val_size
        total = int(share) if share > 1 else math.ceil(share * sum(sizes))
        return apportion(total, sizes) if any(sizes) else sizes

    def _parts(self, names: Sequence[str] | None) -> list[MixtureComponent]:
        with Patches.READ_ENTRY.wrapped(review_entry):
            attributes = loader.get_dataset_list(names, self.data_args.dataset_dir) if names else []
        # Stock keeps its datasets in a dictionary, so a name that is listed twice counts once.
        return [self._part(name, each) for name, each in dict(zip(names or [], attributes, strict=True)).items()]

    def _part(self, name: str, attributes: Any) -> MixtureComponent:
        if attributes.ranking != (self.stage == "rm"):
            raise StreamError(
                f"{name} has `ranking: {str(attributes.ranking).lower()}` in dataset_info.json, which does not suit "
                "the stage. dpo and rm train on preference pairs, and sft does not."
            )
        source, correction = open_in_place(name, attributes, self.data_args.dataset_dir, self._cache)
        if source is None:
            source = open_table(
                name, attributes, self.model_args, self.data_args, self.training_args, self.request.streaming
            )
        is_multimodal = any(getattr(self.template.mm_plugin, f"{kind}_token") for kind in KINDS)
        part = MixtureComponent(
            name,
            source,
            RowReader(attributes, self.data_args, MediaFinder(self._cache), is_multimodal),
            self._selection(source, attributes),
            self._options[name],
            correction,
        )
        if self.request.spot_checks:
            part.require_media("Set media_dir to the folder that the paths start from.")
        return part

    def _selection(self, source: Source, attributes: Any) -> Subset:
        rows, blocks = len(source), getattr(source, "blocks", None)
        key = derive_key(self.training_args.seed, "selection")
        most = math.inf if self.data_args.max_samples is None else self.data_args.max_samples
        if attributes.num_samples is not None:
            return Subset.of(rows, key, blocks).sample(int(min(attributes.num_samples, most)))
        return Subset.of(int(min(rows, most)), key if self._is_split and self.request.shuffle else None, blocks)
