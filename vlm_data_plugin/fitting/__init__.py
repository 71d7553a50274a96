"""Fits an over-long row to the length limit. It knows no model: it measures versions of the row.

There is one rule. A fitted row is a prefix of the whole row, with media that may be smaller:

1. Shrink the media, and keep all the text.
2. If that is not enough, cut the tokens at the last label within the limit.
3. Otherwise, skip the row.

So no label is ever trained on without everything that came before it. The one exception is left truncation, which
drops the oldest turns, and which the user has to ask for.

    fitter.py          applies the rule to one row
    token_counter.py   counts tokens by running the host's encoder on blank media
    excerpts.py        shortens a huge row, so that it can be measured quickly
    budget.py          step 1: shares a token budget between the media of a row
    candidates.py      step 1: the smaller sizes of one image or video
    legibility.py      step 1: finds print, which limits shrinking
    coordinates.py     step 1: finds pixel coordinates, which forbid shrinking
    truncation.py      step 2: cuts encoded features
    search.py          bisection
    placeholders.py    for the hosts' readers: matches placeholders to media

All of it runs wherever a row is loaded: in the workers, and in the rank (the trainer's process) when that loads one
itself.
"""
