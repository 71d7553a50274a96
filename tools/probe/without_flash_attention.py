"""An ms-swift plugin that lets `--packing` start on a CPU. The batches are real; the attention over them would not be."""

from vlm_data_plugin.hosts.swift.versions import SftArguments


def _allow_any_attention(args):
    args.padding_free = args.padding_free or args.packing


SftArguments._check_padding_free = _allow_any_attention
