"""The adapter for LLaMA-Factory. `dataset_loader: vlm_stream` in a yaml turns it on.

In this package, "the multimodal plugin" and arguments named `plugin` mean LLaMA-Factory's own `Template.mm_plugin`,
which opens media and expands placeholders into tokens. "The plugin" alone means this project.

Imported even if the plugin is not turned on, so these files import nothing heavy:
    hook.py          Waits until the host's argument parser is imported.
    activation.py    Looks for `dataset_loader` in the config.
    patches.py       Lists everything that the plugin patches in the host.

Run in the rank:
    workflow.py      Patches the host's training workflows.
    arguments.py     Takes the plugin's options out of the config.
    settings.py      Says which of the host's settings are honored, refused or without effect.
    datasets.py      Converts the host's dataset options to a `DataSpec`.
    sources.py       Opens the records of an entry of dataset_info.json.
    board.py         Shows the plugin's messages in LlamaBoard's log pane.
    predictions.py   Adapts generation and the predictions file to fitted and skipped rows.

Created in the rank, and then used by its workers:
    rows.py          Converts a record to a row with the host's converter.
    messages.py      Normalizes the messages of a record for that converter.
    encoder.py       Converts a row to features with the host's template.
    kto.py           Does the same for KTO, with an answer that is borrowed from another row.
    counting.py      Counts the tokens of images without decoding them.
    decoding.py      Decodes each media file only once.
    tile_order.py    Keeps InternVL's images and video frames in the order of their tokens.
    vision_tower.py  Lets the model call its vision tower once for a batch's images and videos.

Run in a worker:
    video_loop.py    Decodes only the video frames that the host samples, and plans them for the frame cache.
    versions.py      Fixes the collation of packs in LLaMA-Factory 0.9.5.

Run by the command-line tools:
    offline.py       Sets the host up with no GPU and no weights.
    describe.py      Builds the `RunSpec` of a config, for `check`, `preview` and `compare`.
    stock.py         Runs the host's own data path, for `compare`.
"""
