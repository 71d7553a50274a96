"""`vlm-stream report`: turns the record of a run into one page. It needs no trainer, no config and no weights.

In reading order:
    history.py   reads the record into arrays
    outliers.py  finds the rows whose loss is unusually high, and the spikes of the loss
    records.py   reads the text and the images of those rows from the annotation files
    charts.py    draws figures over time
    page.py      puts the page together
"""
