"""The adapter for ms-swift. The user turns the plugin on by passing the file in register/ to ms-swift.

Runs in every Python interpreter:
    hook.py             hides the secrets of URLs in the command that the `swift` launcher prints

Runs in the training process (the rank):
    register/           holds the file that ms-swift imports
    workflow.py         patches ms-swift's training pipelines
    settings.py         lists the supported settings, and decides how batches may be balanced
    megatron_workflow.py, megatron_arguments.py, megatron_schedule.py
                        do the jobs of the previous two files for Megatron-SWIFT
    datasets.py         turns ms-swift's dataset options into a `DataSpec`
    sources.py          opens the records of a dataset
    tables.py           parses a dataset name, and loads a table with ms-swift's own code
    dummy_media.py      makes all ranks of a sharded model call the same media encoders
    rollouts.py         patches the trainers of GRPO and GKD
    splicing.py         encodes their completions without processing any media again
    held_out.py         saves the validation split for `swift infer`
    saved_arguments.py  controls what args.json stores, and reads that file back

Created in the rank, and then used by the rank's workers:
    rows.py             converts a record to a row with ms-swift's preprocessor
    encoder.py          converts a row to features with ms-swift's template
    retrieval.py        reads and encodes rows for embedding and reranker models
    prompts.py          reads and encodes the prompts of GRPO and GKD
    kto.py              reads and encodes the rows of KTO
    pairs.py            reads the two sides of a preference pair
    boxes.py            keeps grounding boxes aligned with their images
    media_limits.py     applies one dataset's own limits on pixels and frames
    videos.py           applies a row's own settings to the row's videos
    audio.py            loads the audio of audio files and videos

Runs in a worker:
    frame_plan.py       decodes each video once, and caches the frames
    decord_video.py     returns the same frames as decord, but faster

The rank encodes rows without workers for `--predict_with_generate`, and for a template that may run a neural network.

Used by the command-line tools:
    offline.py          sets ms-swift up with no GPU and no weights
    describe.py         describes the run for `check`, `preview` and `compare`
    stock.py            runs ms-swift's own data path for `compare`

Used everywhere:
    patches.py          lists everything that the plugin patches in ms-swift
    templates.py        lists what each template needs from the model, which decides whether workers can be used
    versions.py         hides the differences between versions of ms-swift
"""
