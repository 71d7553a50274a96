"""The one list of what the plugin does otherwise than stock, on purpose. `compare` and the docs both use it."""

from enum import Enum

LLAMAFACTORY = "LLaMA-Factory"
SWIFT = "ms-swift"
_BOTH = "Both"


class Difference(Enum):
    """Each has the host that it concerns, what the plugin does, and what stock does."""

    LONG_ROW = _BOTH, "It is fitted, or skipped with a ledger line.", "It is cut or dropped."
    BAD_ROW = (
        _BOTH,
        "A row with no answer or question, a media token in its text, a surplus placeholder, a cut-off video, empty "
        "audio, an invisible image, or media or a setting that would not reach the model is "
        "skipped with a ledger line. It keeps its place when rows are split and sampled.",
        "It trains on what is there, drops the row or crashes.",
    )
    UNTIDY_ROW = (
        _BOTH,
        "Absent columns, typed parts, numbers as text, media beside the annotations or in archives, and slivers train.",
        "It drops the row, loses its media or crashes.",
    )
    UNTIDY_DATASET = (
        _BOTH,
        "Tar shards, URLs, broken lines, columns that change type and folders with stray files are read.",
        "It cannot load the dataset.",
    )
    RECORD_AS_WRITTEN = (
        _BOTH,
        "A JSON record reaches the template as it is written.",
        "Its table adds other rows' keys as nulls, reorders keys, and turns 1 into 1.0, such as in a tool's schema.",
    )
    PLACEHOLDER_IN_TEXT = (
        _BOTH,
        "A placeholder in an answer stays text when the prompts account for all the media.",
        "It takes a file that belongs to a later prompt, or crashes.",
    )
    DEEP_IMAGE = (
        _BOTH,
        "A 16-bit image is scaled to 8 bits, by its declared depth or `image_bits`.",
        "It is clipped to white.",
    )
    TRANSPARENT_IMAGE = _BOTH, "A transparent image is put on white.", "The transparent pixels mostly turn black."
    LONG_AUDIO = _BOTH, "A row whose audio the model would not hear whole is skipped.", "Its audio is cut."
    TEXT_ONLY = _BOTH, "With `text_only`, media and its placeholders are left out.", "It has no such option."
    VIDEO_AT_IMAGE_TAG = (
        _BOTH,
        "In a row with videos and no image, `<image>` marks the place of a video.",
        "It crashes, or trains on the tag as text.",
    )
    TOOL_MESSAGES = (
        _BOTH,
        "OpenAI's `tool_calls` train as calls, with their text. Typed parts in a tool's result are text and media.",
        "Calls are escaped or lost in LLaMA-Factory, and parts become JSON text in ms-swift.",
    )
    TURNED_TIFF = _BOTH, "A TIFF with an orientation is upright and keeps its shape.", "It can be squashed or striped."
    EMBEDDED_JPEG = _BOTH, "An image in a table is decoded once.", "It is compressed again, which alters a JPEG."
    VIDEO_HEADER = (
        _BOTH,
        "A video whose header lacks or misstates its frames, such as TS or a cut MP4, is shown at its true times.",
        "It takes the wrong frames, tells the wrong times or crashes.",
    )
    EXIF_ROTATION = _BOTH, "With `exif_rotation: apply`, photos are turned upright.", "It turns only those in tables."
    FAST_DECODING = _BOTH, "With `decode: fast`, pixels are within 38 dB.", "It has no such option."
    ORDER = _BOTH, "Shuffles, samples and random splits draw other rows, as many.", "It draws with its own generators."
    MIXING = _BOTH, "Shares are exact, and apply to training alone.", "Shares are drawn, and apply to evaluation too."
    REPEATS = (
        _BOTH,
        "Validation rows are held out before any row is repeated, and once for a dataset that is listed twice.",
        "Copies of one row can be in both splits.",
    )
    EVALUATION = _BOTH, "Every row counts once, and none is packed.", "A short last batch weighs more, or is dropped."
    FOLDER_FILES = (
        LLAMAFACTORY,
        "A folder's files are read by name, unless `split` takes a slice. Hidden ones are left out.",
        "It reads them in the order of the disk, which decides what `max_samples` keeps, and loses `a[1].jsonl`.",
    )
    CLOUD_SPLIT = LLAMAFACTORY, "A slice in `split` applies to `cloud_file_name` too.", "It is ignored there."
    SEVERAL_VIDEOS = (
        LLAMAFACTORY,
        "Each video of a Qwen3-VL row has its own frame count and timestamps.",
        "All get those of the first.",
    )
    NEAT_PACKS = LLAMAFACTORY, "They train with no images, and at any `cutoff_len`.", "0.9.5 crashes on both."
    IMAGES_AND_VIDEOS = (
        LLAMAFACTORY,
        "A batch with both gives Qwen's models its videos as images, with the same loss, if several ranks train or "
        "shard the vision tower.",
        "It calls the tower twice, so DDP crashes and ZeRO-3 hangs.",
    )
    TILE_ORDER = (
        LLAMAFACTORY,
        "InternVL's images and frames fill their own tokens, in any order.",
        "A video that comes before an image of its batch swaps pixels with it.",
    )
    ROOM_TO_GENERATE = (
        LLAMAFACTORY,
        "Generation during training has room for an answer as long as the reference.",
        "It stops at `cutoff_len` in all, and crashes on a prompt of that length.",
    )
    REJECTED_SIDE = (
        SWIFT,
        "A rejected side with the same prompt gets the prompt's media, boxes and tools, and no other media.",
        "`rejected_messages` gets none of those, and `rejected_response` gets all.",
    )
    VIDEO_AUDIO = (
        SWIFT,
        "The model hears each file whole, and of a video the segment that it sees, in step with the frames.",
        "It hears the whole video from its first sample, and misreads some raw audio and MP3 files.",
    )
    SAVED_VALIDATION = (
        SWIFT,
        "`args.json` names the file of held-out rows as `val_dataset`.",
        "`swift infer` draws the split again.",
    )

    def __init__(self, host: str, ours: str, stock: str) -> None:
        self.host = host
        self.ours = ours
        self.stock = stock

    def concerns(self, host: str) -> bool:
        return self.host in (_BOTH, host)

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")
