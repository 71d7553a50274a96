"""Analyzes the data of a run for `check`, `preview` and `compare`, and formats the results.

All three commands start from a `RunSpec`, and load rows with the code that training uses.

The files, in reading order:
    source_stats.py  `check`: loads all rows, and collects statistics for each source
    steps.py         works out which rows each step trains on
    balance.py       estimates how much of each step is useful work, for each value of `balance`
    forecast.py      predicts whether unusable rows would stop training
    summary.py       collects the results of `check` as plain data
    words.py         formats the summary for the terminal
    examples.py      picks the longest rows, and makes excerpts and thumbnails of them for the HTML page
    page.py          formats the summary as an HTML page, styled by page.css
    previews.py      `preview`: finds one row, or the rows of a step
    sample_text.py   formats a loaded row as text, for previews.py
    comparison/      `compare`

`examples.make_example` and the functions of sample_text.py run in workers, as the function of a `RowVisitor`, so that
no decoded pixels have to be sent back. The rest runs in the command's own process.
"""
