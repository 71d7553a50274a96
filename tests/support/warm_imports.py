"""Imported once by the process that `warm.py` forks, so that no run pays for it again."""

import gc
from importlib import import_module
from importlib.util import find_spec

from transformers import AutoModelForImageTextToText

from tests.support.jobs import FAMILIES, HOST, IS_SWIFT_3

if HOST == "llamafactory":
    import_module("llamafactory.train.tuner")
    AutoModelForImageTextToText._model_mapping.keys()  # as its loader does, which imports every model
else:
    import_module("swift.trainers.trainers" if IS_SWIFT_3 else "swift.trainers.trainer")
    import_module("swift.llm.train.sft" if IS_SWIFT_3 else "swift.pipelines.train.sft")
    for family in FAMILIES:
        import_module(f"transformers.models.{family}.modeling_{family}")
if find_spec("deepspeed"):  # accelerate imports it whenever it is installed
    import_module("deepspeed")

gc.freeze()  # or each fork's first full collection would copy the whole heap
