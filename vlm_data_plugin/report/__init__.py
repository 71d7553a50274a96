"""What `check`, `preview` and `compare` find out about the data of a run, and how they show it.

They start from a `RunSpec`, and load rows with the code that training uses.

Run in the command's own process:
    source_stats.py   `check`: the pass over all rows, and its counts for each source
    steps.py          which rows each step trains on
    balance.py        how those rows are arranged, and the useful share of each step
    forecast.py       whether training would stop on its bad rows
    summary.py        all that `check` found, as plain data
    words.py          the summary for the terminal
    examples.py       picks the longest rows for the page
    page.py           the summary as HTML, styled by page.css
    previews.py       `preview`: finds a row, or the rows of a step
    comparison/       `compare`

Run in its workers, as the function of a `RowVisitor`, so that no pixels have to be sent back:
    example_row.py    a row as excerpts and thumbnails, for examples.py
    sample_text.py    a row as text, for previews.py
    token_text.py     tokens as text, for sample_text.py

Used on both sides:
    tokenizer.py      what is asked of the host's tokenizer
"""
