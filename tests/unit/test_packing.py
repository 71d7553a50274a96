import random

from hypothesis import given
from hypothesis import strategies as st

from vlm_data_plugin.packing.packer import Packer, Window, count_packs


def packs_of(lengths, capacity, epochs, window=None):
    packer, window = Packer(capacity, len(lengths), lambda row: lengths[row % len(lengths)]), window or Window()
    while window != Window(epochs * len(lengths)):
        rows, window = packer.pack(window)
        yield rows, window


@given(st.lists(st.integers(0, 100) | st.integers(0, 9), min_size=1, max_size=300))
def test_every_row_is_packed_once_before_any_comes_again(lengths):
    packs = [rows for rows, _ in packs_of(lengths, 100, epochs=2)]
    assert all(rows and sum(lengths[row % len(lengths)] for row in rows) <= 100 for rows in packs)
    order = [row for rows in packs for row in rows]
    assert sorted(order[: len(lengths)]) + sorted(order[len(lengths) :]) == list(range(2 * len(lengths)))


@given(st.lists(st.integers(0, 100), min_size=1, max_size=120), st.data())
def test_a_window_is_all_that_resuming_needs(lengths, data):
    whole = list(packs_of(lengths, 100, epochs=2))
    done = data.draw(st.integers(1, len(whole)))
    assert list(packs_of(lengths, 100, epochs=2, window=whole[done - 1][1])) == whole[done:]


def test_packs_are_full_and_no_row_waits_for_long():
    draw = random.Random(0)
    lengths = [min(int(draw.lognormvariate(6, 0.9)) + 1, 4096) for _ in range(5000)]
    assert sum(lengths) / 4096 / count_packs(lengths, 4096) > 0.99
    order = [row for rows, _ in packs_of(lengths, 4096, epochs=1) for row in rows]
    assert max(abs(place - row) for place, row in enumerate(order)) < 200


def test_the_choices_that_checkpoints_depend_on():
    lengths = [60, 0, 50, 30, 10, 45, 25, 100, 5]
    assert [rows for rows, _ in packs_of(lengths, 100, epochs=1)] == [[0, 3, 4], [1, 2, 5, 8], [6], [7]]
