"""An ms-swift plugin that lets `--packing` start on a CPU. Only the batches are of use then."""

from vlm_data_plugin.hosts.swift.versions import SftArguments


def _allow_any_attention(args):
    args.padding_free = args.padding_free or args.packing


SftArguments._check_padding_free = _allow_any_attention
