"""The adapter for LLaMA-Factory. `dataset_loader: vlm_stream` in a yaml turns it on.

Loaded whether or not it is asked for, and so kept light:
    hook.py         waits for the host's argument parser to be imported
    activation.py   looks for `dataset_loader` in the config
    patches.py      all that we patch in the host

Run in the rank:
    workflow.py     steps into the host's training workflows
    arguments.py    takes our keys out of the config
    settings.py     what becomes of each of the host's settings
    datasets.py     from its dataset options to lazy datasets
    sources.py      the records behind an entry of dataset_info.json
    board.py        our messages in LlamaBoard's log pane
    predictions.py  generating and saving predictions

Made in the rank, and then used by its workers:
    rows.py         from a record to a row, by the host's converter
    samples.py      a row as a user's transform gets it
    encoder.py      from a row to features, by the host's template
    counting.py     the tokens of images, without their pixels
    decoding.py     each media file decoded once
    tile_order.py   InternVL's images and frames, in the order of their tokens
    vision_tower.py one call of the tower for a batch's images and videos

Run in a worker:
    video_loop.py   only the chosen frames of a video decoded
    frame_plan.py   that choice learnt beforehand, for the frame cache
    versions.py     what differs between the host's versions

Run by the command-line tools:
    offline.py      the host, set up with no GPU and no weights
    spec.py      our datasets, for `check`, `preview` and `compare`
    stock.py        the host's own data path, for `compare`
"""
