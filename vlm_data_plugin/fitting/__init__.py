"""Finds the least lossy version of an over-long row that fits the limit. It knows no model: it measures candidates.

A row gives up first what changes its meaning least, and stops as soon as it fits:

1. The resolution of its media, and then the frames of its videos. All the text stays.
2. Whole turns, which leaves those that stay as they were written.
3. The middle of its prompts, since the question is usually at one end.
4. The end of its answer. This is cut from the tokens, so that no end token teaches the model to stop there.
5. Its place. A row is skipped rather than teach something that the whole row did not.

    fitter.py          takes a row through those steps
    token_counter.py   counts tokens by running the host's encoder on blank media
    budget.py          step 1: shares a token budget between the media of a row
    candidates.py      step 1: the smaller sizes of one image or video
    coordinates.py     step 1: finds pixel coordinates, which forbid resizing
    shortening.py      steps 2 and 3: chooses the text to give up
    text.py            step 3: takes the middle out of messages; excerpts of huge rows
    truncation.py      step 4: cuts encoded features
    labels.py          step 5: compares the labels with those of the whole row
    search.py          bisection
    placeholders.py    for the hosts' readers: matches placeholders to media

All of it runs wherever a row is loaded: in the workers, and in the rank (the trainer's process) when that loads one
itself.
"""
