"""Carries a checkpoint's datasets over to those of the config, and begins a new stage if they differ.

Every dataset that the checkpoint knows keeps its validation split and its cursor, even while it is out of the run.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vlm_data_plugin.loader.record_sample import hash_held_out
from vlm_data_plugin.loader.repairs import LostRows, recognise, stored_datasets, with_old_numbers
from vlm_data_plugin.log import announce, counted
from vlm_data_plugin.plan.stages import Grid, Standing, schedule_from
from vlm_data_plugin.rows.component import MixtureComponent
from vlm_data_plugin.rows.dataset import LazyDataset
from vlm_data_plugin.rows.stats import RowStats
from vlm_data_plugin.sampling.cursor import Cursor
from vlm_data_plugin.sampling.mixture import MixtureSampler, Stage
from vlm_data_plugin.sampling.phases import apportion, total_counts


class CarriedOver:
    """The datasets of the config, each with the row numbers and the validation split that it had at a checkpoint.

    Args:
        content: The stored data state.
        given: The training dataset, as the config and the files give it now.

    Attributes:
        stage: The checkpoint's stage.
        sampler: The order of that stage.

    Raises:
        LostRows: If the rows of a dataset have moved, or the config asks for another validation split.
    """

    def __init__(self, content: Mapping[str, Any], given: LazyDataset) -> None:
        self.stage = Stage.from_json(content["order"]["stage"])
        self.sampler = MixtureSampler(self.stage, content["order"]["seed"], content["order"]["shuffle"])
        self._given, self._stored = given, stored_datasets(content)
        self._indices = recognise(given, self._stored)  # the index in `_stored` of each component, or None
        self._components = [
            component if index is None else with_old_numbers(component, self._stored[index], config)
            for component, index, config in zip(given.components, self._indices, given.configs, strict=True)
        ]
        self._require_same_split(content["asked"])
        if any(index is not None and self._stored[index].subset.held_out for index in self._indices):
            self._components = list(map(self._without_trained_validation, self._components, self._indices))
        if given.holdout and not self._held_out():
            raise LostRows(
                "none of the remaining datasets has validation rows", "Or keep a dataset that has such rows."
            )
        has_changed = content["order"]["data"] != [component.source.fingerprint for component in self._components]
        if given.holdout and (has_changed or content.get("skips_held_out_copies")):
            # A repair or a new dataset may have put a copy of a held-out record among the training rows.
            held_out = hash_held_out(self._components)
            self._components = [replace(component, held_out_by_hash=held_out) for component in self._components]

        stored_cursors = [*self.stage.cursors, *(Cursor.from_json(each.cursor) for each in self._stored if each.taken)]
        labels = iter(range(1 + max(cursor.label for cursor in stored_cursors), 2**31))
        self._before = [
            given.new_cursor(component, next(labels)) if index is None else stored_cursors[index]
            for component, index in zip(self._components, self._indices, strict=True)
        ]
        self._cursors = [self._extended(number, cursor) for number, cursor in enumerate(self._before)]
        self._sizes = tuple(map(self._size_of, range(len(self._cursors))))
        self._phases = given.mixing.phases_for(self._sizes)
        if not any(map(any, self._phases)):
            raise given.no_rows_error(
                {each.name: size for each, size in zip(self._components, self._sizes, strict=True)}
            )

    def changes(self, step: int, grid: Grid) -> list[str]:
        """Returns a clause for each difference that calls for a new stage at `step`."""
        listed, changes = range(len(self.stage.cursors)), []
        for number, (component, index) in enumerate(zip(self._components, self._indices, strict=True)):
            if index is None or index not in listed:
                changes.append(f"{component.name} is added, with {counted(self._sizes[number], 'row')}")
            else:
                changes += self._changes_of(number, index)
        changes += [f"{self._stored[index].name} is removed" for index in listed if index not in self._indices]
        if not changes and self._indices != list(listed):
            changes.append("the datasets are listed in another order")
        if not changes and self._phases != list(self.stage.phases):
            changes.append("the datasets have new shares")
        stored_schedule = {turn.step: turn.shares for turn in self.stage.turns}
        if schedule_from(stored_schedule, step) != schedule_from(self._given.config.mix_schedule, step):
            changes.append("mix_schedule is different")
        if not changes and self.stage.epochs not in (None, grid.known_epochs):
            changes.append("the run has another number of epochs")
        return changes

    def unchanged(self) -> LazyDataset:
        """Returns the dataset that continues the checkpoint's stage. Call this method if there are no `changes`."""
        return self._dataset_in(self.stage, self._removed(None))

    def restarted(self) -> LazyDataset:
        """Returns the dataset with the order of a new run, and with the checkpoint's validation split."""
        cursors = [
            replace(self._given.new_cursor(component, label), parts=cursor.parts)
            for label, (component, cursor) in enumerate(zip(self._components, self._cursors, strict=True))
        ]
        return self._dataset_in(Stage.first(cursors, self._phases, self._sizes), self._removed(None))

    def continued(self, standing: Standing) -> LazyDataset:
        """Returns the dataset whose stage begins at `standing`. `Grid.beginning_at` must then choose its epochs."""
        cursors, taken = [], []
        for number, (cursor, index) in enumerate(zip(self._before, self._indices, strict=True)):
            rows = 0
            if index is not None and index < len(standing.cursors):
                cursor, rows = standing.cursors[index], standing.taken[index]
            elif index is not None:
                its_round, rows = self._stored[index].taken or (0, 0)
                rows *= its_round == standing.round
            if not rows and not cursor.rows_left:  # rows that are added between two rounds join the next pass
                cursor = cursor.at_next_pass()
            extended = self._extended(number, cursor)
            cursors.append(extended)
            # Rows that are behind the cursor count as given, if the filter keeps them now.
            taken.append(max(rows + (extended.rows - extended.rows_left) - (cursor.rows - cursor.rows_left), 0))
        rest = self._given.mixing.phases_for(
            tuple(max(size - rows, 0) for size, rows in zip(self._sizes, taken, strict=True))
        )
        stage = Stage.first(cursors, self._phases, self._sizes)
        if standing.is_scheduled:  # the schedule has ignored the sizes of the datasets, so only the total counts
            rest = [apportion(max(stage.length - sum(taken), 0), total_counts(self._phases))]
        stage = stage._replace(round=standing.round, taken=tuple(taken), rest=rest)
        return self._dataset_in(stage, self._removed(standing))

    def mention_repairs(self) -> None:
        """Logs a warning for each dataset whose files have changed without giving the run more rows."""
        for component, index, before, now in zip(
            self._components, self._indices, self._before, self._cursors, strict=True
        ):
            if index is None or component.source.fingerprint == self._stored[index].fingerprint:
                continue
            if len(now.parts) == len(before.parts):
                announce(
                    f"{component.name} has changed since the checkpoint, but gives the run the same number of rows. "
                    "Training continues at the next unseen row.",
                    logging.WARNING,
                )

    def renamed(self, stats: RowStats) -> RowStats:
        """Returns the counts of the earlier steps, with each dataset under the name that it has now."""
        pairs = zip(self._components, self._indices, strict=True)
        names = {self._stored[index].name: component.name for component, index in pairs if index is not None}
        each = (RowStats(datasets={names.get(name, name): own}) for name, own in stats.datasets.items())
        return replace(stats, datasets=RowStats.merge(each).datasets)

    def _without_trained_validation(self, component: MixtureComponent, index: int | None) -> MixtureComponent:
        """Returns an added dataset without a validation split if it shares records with a dataset that has trained."""
        subset = component.subset
        if index is not None or not subset.held_out:
            return component
        for stored in self._stored:
            if stored.sample and stored.sample.overlaps(component.source, stored.subset.population):
                announce(
                    f"{component.name} shares records with {stored.name}, so it gets no validation rows of its own."
                )
                return replace(
                    component, subset=replace(subset, stop=subset.population, count=len(subset) + len(subset.held_out))
                )
        return component

    def _changes_of(self, number: int, index: int) -> Iterator[str]:
        name, before, now = self._components[number].name, self._before[number], self._cursors[number]
        gained = sum(map(len, now.parts[len(before.parts) :]))
        if gained:
            yield f"{name} has gained {counted(gained, 'row')}"
        records = max(part.population for part in before.parts)
        masks = [np.zeros(records, bool) if each.dropped is None else each.dropped[:records] for each in (before, now)]
        if not np.array_equal(masks[0], masks[1]):
            yield f"the filter of {name} keeps other rows, {now.rows:,} in place of {before.rows:,}"
        elif not gained and self._sizes[number] != self.stage.sizes[index]:
            yield f"{name} gives {counted(self._sizes[number], 'row')} in place of {self.stage.sizes[index]:,}"

    def _selected(self, number: int) -> int:
        """Returns the training rows that the config selects from a dataset, given its stored split and no filter."""
        return max(self._given.asked[number][0] - len(self._components[number].subset.held_out), 0)

    def _extended(self, number: int, cursor: Cursor) -> Cursor:
        """Returns the cursor with the dataset's current filter, and with the rows that the dataset has gained."""
        component, selection = self._components[number], self._given.components[number].subset
        rows = min(self._selected(number), selection.population - len(component.subset.held_out))
        return cursor.covering(rows, selection).filtered(component.dropped)

    def _size_of(self, number: int) -> int:
        cursor = self._cursors[number]
        return self._selected(number) * cursor.rows // max(sum(map(len, cursor.parts)), 1)

    def _removed(self, standing: Standing | None) -> list[dict[str, Any]]:
        """Returns the descriptions of the stored datasets that the config does not list."""
        removed = []
        for index, stored in enumerate(self._stored):
            if stored.taken is None and standing:
                stored = stored._replace(
                    cursor=standing.cursors[index].to_json(), taken=[standing.round, standing.taken[index]]
                )
            removed += [stored._replace(taken=stored.taken or [0, 0])._asdict()] * (index not in self._indices)
        return removed

    def _require_same_split(self, asked: Sequence[Sequence[int]]) -> None:
        """Raises LostRows if the config has turned the validation split on or off, or has changed only its size."""
        now = self._given.asked
        has_same_rows = self._indices == list(range(len(asked))) and [n for n, _ in now] == [n for n, _ in asked]
        held_then, held_now = (sum(held for _, held in each) for each in (asked, now))
        if bool(held_then) != bool(held_now) or (has_same_rows and now != asked):
            raise LostRows(f"the validation split has changed, from {held_then:,} to {held_now:,} held-out rows")

    def _dataset_in(self, stage: Stage, removed: Sequence[Mapping[str, Any]]) -> LazyDataset:
        """Returns the given dataset itself if it already is the result, so that its fork server can be kept."""
        given = self._given
        is_same = self._components == list(given.components)
        if is_same and not removed and stage.to_json() == given.sampler.stage.to_json():
            return given
        dataset = given.with_components(self._components, stage)
        dataset.removed = removed
        if given.holdout and not is_same:
            dataset.holdout = given.holdout._replace(dataset=given.holdout.dataset.with_components(self._held_out()))
        return dataset

    def _held_out(self) -> list[MixtureComponent]:
        """Returns the validation components. Components with the same content share one set of held-out rows."""
        validation: dict[str, MixtureComponent] = {}
        for each in self._components:
            if each.subset.held_out:
                component = replace(each.without("transform"), subset=each.subset.held_out, held_out_by_hash={})
                validation.setdefault(each.source.fingerprint, component)
        return list(validation.values())


def announce_changes(changes: Sequence[str], step: int, steps: int) -> None:
    """Logs the one line that says how the mixture has changed. `steps` is the run's new length, or 0."""
    message = (
        f"The mix changes after step {step:,}: {'; '.join(changes)}. Each dataset continues with its next unseen row."
    )
    if steps:
        message += f" The run now has {counted(steps, 'step')}, and the learning-rate schedule follows that length."
    announce(message, logging.WARNING)
