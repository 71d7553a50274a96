"""A packed run's own estimate and schedule, replayed over lengths that are already known."""

from vlm_data_plugin.plan.pack_estimate import affordable, estimate_packs, sample_positions, schedule_for
from vlm_data_plugin.plan.packed import packed_positions
from vlm_data_plugin.plan.packer import Packer, Window
from vlm_data_plugin.types import Outcome


def replay(dataset, length_of, ranks=1, epochs=1, are_videos=False):
    """For each epoch, the packs of all ranks, step by step. A pack is a list of RowIds, which `length_of` takes."""
    sampler = dataset.sampler
    shares = [packed_positions(len(dataset), rank, ranks) for rank in range(ranks)]

    def estimate(positions):
        outcomes = (
            Outcome("a", position, length_of(sampler.row_at(0, position)), kinds=frozenset(["video"] * are_videos))
            for position in sample_positions(sampler, positions)
        )
        return estimate_packs(dataset, positions, affordable(outcomes))

    schedule = schedule_for(list(map(estimate, shares)), sampler, 1, epochs)

    def packs_of(positions):
        rows = [sampler.row_at(epoch, position) for epoch in range(epochs) for position in positions]
        lengths = list(map(length_of, rows))

        def length_at(row):
            while row >= len(rows):  # a rank that runs out goes on into a later epoch
                epoch, index = divmod(len(rows), len(positions))
                rows.append(sampler.row_at(epoch, positions[index]))
                lengths.append(length_of(rows[-1]))
            return lengths[row]

        packer, window = Packer(dataset.encoder.pack_length, len(positions), length_at), Window()
        for number in range(epochs * len(schedule)):
            (pack,), window = schedule.batch(number, packer, window)
            yield [rows[row] for row in pack]

    steps = zip(*map(packs_of, shares), strict=True)
    return [[pack for _ in range(len(schedule)) for pack in next(steps)] for _ in range(epochs)]
