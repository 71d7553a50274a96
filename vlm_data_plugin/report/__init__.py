"""Analyzes the data of a run for `check`, `preview` and `compare`, and formats the results.

All three commands start from a `RunSpec`, and load rows with the code that training uses.

The files, in reading order:
    source_stats.py  `check`: loads all rows, and collects statistics for each source
    overlaps.py      finds duplicates, and validation rows that share media with training rows
    host_scale.py    measures how far the host's own pixel limit shrinks images
    steps.py         works out which rows each step trains on
    balance.py       estimates how much of each step is useful work, for each value of `balance`
    forecast.py      predicts whether unusable rows would stop training
    summary.py       collects the results of `check` as plain data
    words.py         formats the summary for the terminal
    examples.py      picks the longest rows, and makes excerpts and thumbnails of them for the HTML page
    page.py          formats the summary as an HTML page
    html.py          builds HTML pages in which text stays text, styled by page.css
    previews.py      `preview`: shows one row
    step_rows.py     `preview`: lists the rows of steps
    sample_text.py   formats a loaded row as text, for previews.py
    comparison/      `compare`
    training/        `report`, which reads only the files that a run has written

`examples.make_example` and the functions of sample_text.py run in workers, as the function of a `RowVisitor`, so that
no decoded pixels have to be sent back. The rest runs in the command's own process.
"""
