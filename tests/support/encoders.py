"""Each host's real template and processor, without a model or a trainer."""

import copy
from functools import cache
from types import SimpleNamespace

from tests.support.jobs import FAMILIES, HOST, IS_SWIFT_3, model_folder
from vlm_data_plugin.config import Config
from vlm_data_plugin.media.finding import MediaFinder
from vlm_data_plugin.storage.cache import Cache


@cache
def parts(models, family, template_name=None, pairs=False, **settings):
    """A row reader, an encoder, a collator and a tokenizer. `settings` are the host's, such as how it labels."""
    folder = str(models / model_folder(family))
    return (_llamafactory if HOST == "llamafactory" else _swift)(folder, family, template_name, pairs, settings)


def _llamafactory(folder, family, template_name, pairs, settings):
    import torch
    from llamafactory import data
    from llamafactory.data.parser import DatasetAttr
    from llamafactory.hparams import DataArguments, ModelArguments
    from llamafactory.model import load_tokenizer

    from vlm_data_plugin.hosts.llamafactory.encoder import TemplateEncoder
    from vlm_data_plugin.hosts.llamafactory.rows import ConverterReader

    loaded = load_tokenizer(ModelArguments(model_name_or_path=folder, crop_to_patches=True))
    data_args = DataArguments(template=template_name or FAMILIES[family][0], **settings)
    template = copy.copy(data.get_template_and_fix_tokenizer(loaded["tokenizer"], data_args))  # the host's is global
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    columns = {name: name for name in ("messages", "images", "videos", "audios", "tools")}
    columns |= {"ranking": True, "chosen": "chosen", "rejected": "rejected"} if pairs else {}
    reader = ConverterReader(
        DatasetAttr("file", "test", "sharegpt", **tags, **columns), data_args, MediaFinder(Cache()), template
    )
    encoder = TemplateEncoder(template, loaded["tokenizer"], loaded["processor"], data_args, "rm" if pairs else "sft")
    if pairs:
        collate = data.PairwiseDataCollatorWithPadding(template=template, **loaded)
    else:
        collate = data.SFTDataCollatorWith4DAttentionMask(template=template, compute_dtype=torch.float32, **loaded)
    return SimpleNamespace(read=reader, encoder=encoder, collate=collate, tokenizer=loaded["tokenizer"])


def _swift(folder, family, template_name, pairs, settings):
    import torch
    from transformers import AutoModelForImageTextToText, Qwen2_5OmniForConditionalGeneration

    from vlm_data_plugin.hosts.swift.encoder import TemplateEncoder
    from vlm_data_plugin.hosts.swift.rows import PreprocessorReader
    from vlm_data_plugin.hosts.swift.versions import dataset

    if IS_SWIFT_3:
        from swift.llm import get_model_tokenizer as get_model_processor
        from swift.llm import get_template
    else:
        from swift.model import get_model_processor
        from swift.template import get_template

    _, _, model_type, default_template = FAMILIES[family]
    _, processor = get_model_processor(folder, model_type=model_type, load_model=False, torch_dtype=torch.float32)
    if template_name and family == "internvl":  # the original InternVL has a tokenizer for its processor
        processor.tokenizer.model_info, processor.tokenizer.model_meta = processor.model_info, processor.model_meta
        processor = processor.tokenizer
    template_type = template_name or default_template
    template = get_template(processor=processor, template_type=template_type, max_length=2048, **settings)
    template.set_mode("rlhf" if pairs else "train")
    if template.use_model:
        model_class = Qwen2_5OmniForConditionalGeneration if "omni" in family else AutoModelForImageTextToText
        template.model = model_class.from_pretrained(folder)
    args = SimpleNamespace(model_meta=template.model_meta, task_type=template.task_type, columns=None)
    args.remove_unused_columns, args.disable_auto_column_mapping = True, False
    if pairs:
        args.rlhf_type = "dpo"
    reader = PreprocessorReader(dataset.AutoPreprocessor(), "test", args, MediaFinder(Cache()), Config())
    return SimpleNamespace(
        read=reader, encoder=TemplateEncoder(template), collate=template.data_collator, tokenizer=template.tokenizer
    )


def load(host, record, limit, drop_oldest=False, home="", **options):
    """The sample, and the batch of one that it makes."""
    from vlm_data_plugin.config import Config
    from vlm_data_plugin.rows.row_loader import LoadOptions, RowLoader

    host.encoder.limit, host.encoder.drop_oldest = limit, drop_oldest
    loaders = vars(host).setdefault("loaders", {})  # each remembers what it has measured
    key = drop_oldest, *options.items()
    loader = loaders[key] = loaders.get(key) or RowLoader(host.encoder, Config(**options))
    sample = loader.load(lambda: host.read(copy.deepcopy(record), home), 0, LoadOptions())
    batch = host.collate([dict(sample.features)])
    host.encoder.verify(batch)
    return sample, batch
