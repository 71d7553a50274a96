"""The adapter for ms-swift. Giving it the file in register/ turns it on.

Run in every interpreter:
    hook.py       keeps secrets out of the command that the launcher prints

Run in the rank:
    register/     the file that ms-swift imports
    workflow.py   steps into the host's training pipelines
    settings.py   what becomes of each of the host's settings
    datasets.py   from its dataset options to lazy datasets
    sources.py    the records behind a dataset's name
    tables.py     that name and its table, as the host understands them
    cached.py     the table of a --cached_dataset
    held_out.py   saves the validation split for `swift infer`
    saved_arguments.py  what goes into args.json

Made in the rank, and then used by its workers:
    rows.py       from a record to a row, by the host's preprocessor
    encoder.py    from a row to features, by the host's template
    samples.py    a row as a user's transform gets it
    media_limits.py  one dataset's own limits for pixels and frames
    pairs.py      the two sides of a preference pair
    boxes.py      grounding boxes, which follow their images
    videos.py     a row's own settings for its videos

Run in a worker:
    frame_plan.py    each video decoded once, and its frames cached
    decord_video.py  the frames that decord would give, sooner

The rank encodes by itself for generation, and for a template that may run a network.

Run by the command-line tools:
    offline.py    the host, set up with no GPU and no weights
    spec.py    our datasets, for `check`, `preview` and `compare`
    stock.py      the host's own data path, for `compare`

Used everywhere:
    patches.py    all that we patch in the host
    templates.py  what each template needs of the model, and so whether it gets workers
    versions.py   what differs between the host's versions
"""
