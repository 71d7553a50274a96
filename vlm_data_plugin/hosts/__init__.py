"""Connects the loader to the training programs, which are called hosts. No other package imports a host.

Start with spec.py, the contract between a host's adapter and the core, and then read one adapter:
    spec.py           the description of a run, without its model
    generation.py     the part of that description that only GRPO and GKD have
    llamafactory/     the adapter for LLaMA-Factory
    swift/            the adapter for ms-swift
    trainer/          installs the plugin's loaders in any transformers Trainer; both adapters build on this package
    megatron/         installs the plugin's loaders in Megatron-SWIFT's training loop, for ms-swift's adapter
    chat/             a record reader and an encoder for a script that has no host

The adapters share the other files, which are grouped here by where they run.

In every Python interpreter:
    import_hook.py    calls plugin code when a host imports one of its own modules

In the training process, mostly while the config is read:
    flags.py          extracts settings from yaml keys or command-line flags
    settings.py       classifies a host's settings, refuses unsupported settings and warns about unknown settings
    refusals.py       prints the message of a `StreamError` without a traceback
    per_dataset.py    matches the names in the option `per_dataset` to the datasets
    grounding.py      detects models that write coordinates in pixels

In a worker, called by the readers and encoders:
    records.py        reads the text and media of a record, in all supported formats
    media_columns.py  detects media columns that the config does not read
    pairs.py          names the two sides of a preference pair, and reads the labels of KTO
    feature_check.py  checks that all media reaches the model, and that media tokens match their features
    normalising.py    speeds up some image and video processors

In the command-line tools:
    tokenizer.py      the tokenizer methods that the reports need
    stock.py          runs the host's own data path, as the reference for `compare`
    differences.py    lists the deliberate differences from that data path
    causes.py         finds the deliberate difference that explains a row

patches.py lists what the plugin patches in transformers and `datasets`, in all of these processes.
"""
