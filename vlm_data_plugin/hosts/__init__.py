"""Joins the loader to the trainers, which we call hosts. No other package imports one.

Start with api.py, which is all that an adapter may import, and then read one adapter:
    llamafactory/     the adapter for LLaMA-Factory
    swift/            the adapter for ms-swift
    trainer/          puts our loaders in any transformers Trainer; both adapters build on it
    chat/             records and an encoder for a script with no host

The files here are what those share.

Run in every interpreter:
    import_hook.py    calls code of ours when a host imports one of its modules

Run in the rank, while the config is read:
    flags.py          takes settings out of a yaml's keys or command-line flags
    settings.py       has each of a host's settings honoured, refused or warned of
    per_dataset.py    matches the option `per_dataset` to the datasets

Run in a worker, by the readers and encoders:
    records.py        the text and media of a record, in their many shapes
    feature_check.py  whether media tokens match their features
    normalising.py    a faster way through some image processors

Run by the command-line tools:
    spec.py        a run without its model
    stock.py          the host's own data path, for `compare`
    differences.py    where we differ from that on purpose

patches.py lists what we patch in transformers and `datasets`, wherever that runs.
"""
