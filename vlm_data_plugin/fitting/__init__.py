"""Fits an over-long row to the length limit. This package knows no model: it measures versions of the row.

There is one rule. A fitted row is a prefix of the whole row, with media that may be smaller:

1. Shrink the media, and keep all the text.
2. If that is not enough, cut the tokens after the last label (a token in the loss) within the limit.
3. If there is no such label, skip the row.

So the model never trains on a label without everything that came before that label. The one exception is left
truncation, which drops the oldest turns, and which the user has to ask for.

    fitter.py          applies the rule to one row
    token_counter.py   counts tokens by running the host's encoder on blank images and videos
    excerpts.py        shortens a huge row, so that the row can be measured quickly
    budget.py          step 1: divides a token budget among the media of a row
    candidates.py      step 1: lists the smaller sizes of one image or video
    legibility.py      step 1: finds text in an image or video, which limits shrinking
    coordinates.py     step 1: finds pixel coordinates in the row's text, which forbid shrinking
    truncation.py      step 2: cuts encoded features
    placeholders.py    for the hosts' row readers: matches placeholders such as <image> to media

This code runs wherever a row is loaded: in the workers, and in the rank (the trainer's process) when the rank loads a
row itself.
"""
