"""Lists everything that the plugin deliberately does differently from stock.

`compare` prints these texts, and the table in docs/differences.md must match them exactly.
"""

from enum import Enum

LLAMAFACTORY = "LLaMA-Factory"
SWIFT = "ms-swift"
_BOTH = "Both"


class Difference(Enum):
    """One deliberate difference between the plugin and stock.

    Attributes:
        host: The name of the host that the difference applies to, or "Both".
        ours: What the plugin does.
        stock: What the host does without the plugin.
    """

    LONG_ROW = (
        _BOTH,
        "A row over the length limit is fitted (its media is shrunk, then its end is cut), or is skipped and recorded "
        "in the ledger.",
        "A row over the length limit is truncated or dropped.",
    )
    BAD_ROW = (
        _BOTH,
        "A bad row is skipped and recorded in the ledger, but keeps its position when rows are split and sampled. A "
        "row is bad if it has no answer or no question, a media token in its text, a surplus placeholder, a truncated "
        "video, empty audio, an invisible image, or media or a setting that would not reach the model.",
        "A bad row is trained on as it is, is dropped, or crashes the run.",
    )
    UNTIDY_ROW = (
        _BOTH,
        "A row still trains if it has absent columns, content as a list of typed parts, numbers in place of text, "
        "media next to the annotation file or in an archive, or an extremely narrow image.",
        "A row in an irregular format is dropped, loses its media, or crashes the run.",
    )
    UNTIDY_DATASET = (
        _BOTH,
        "The plugin reads tar shards, URLs, files with broken lines, columns whose type changes between rows, and "
        "folders with unrelated files.",
        "A dataset in an irregular format cannot be loaded.",
    )
    RECORD_AS_WRITTEN = (
        _BOTH,
        "A JSON record reaches the template exactly as the file has it.",
        "Loading JSON into a table adds the keys of other rows as nulls, reorders keys, and turns 1 into 1.0, for "
        "example in a tool's schema.",
    )
    PLACEHOLDER_IN_TEXT = (
        _BOTH,
        "A placeholder such as `<image>` in an answer stays plain text if the prompts already have a placeholder for "
        "every file.",
        "A placeholder in an answer takes a file that belongs to a later prompt, or crashes the run.",
    )
    DEEP_IMAGE = (
        _BOTH,
        "A 16-bit image is scaled to 8 bits, using the bit depth that the file declares or the option `image_bits`.",
        "The values of a 16-bit image are clipped at 255, so the image turns white.",
    )
    TRANSPARENT_IMAGE = (
        _BOTH,
        "A transparent image is placed on a white background.",
        "Transparent pixels usually turn black.",
    )
    LONG_AUDIO = (
        _BOTH,
        "A row is skipped if its audio is longer than the model accepts.",
        "Audio that is longer than the model accepts is truncated.",
    )
    TEXT_ONLY = (
        _BOTH,
        "With the option `text_only`, all media and placeholders are removed from the rows.",
        "There is no option to train on the text alone.",
    )
    VIDEO_AT_IMAGE_TAG = (
        _BOTH,
        "In a row with videos and no images, `<image>` marks the position of a video.",
        "In a row with only videos, `<image>` crashes the run or is trained on as text.",
    )
    TOOL_MESSAGES = (
        _BOTH,
        "OpenAI-style `tool_calls` are trained as tool calls, together with the text of their message. Typed parts in "
        "a tool's result are read as text and media.",
        "LLaMA-Factory escapes or loses `tool_calls`, and ms-swift turns the typed parts of a tool's result into JSON "
        "text.",
    )
    TURNED_TIFF = (
        _BOTH,
        "A TIFF with an orientation tag is rotated upright and keeps its aspect ratio.",
        "A TIFF with an orientation tag can come out squashed or striped.",
    )
    EMBEDDED_JPEG = (
        _BOTH,
        "An image that is embedded in a table is decoded once and never compressed again.",
        "An embedded image is decoded and compressed again, which changes the pixels of a JPEG.",
    )
    VIDEO_HEADER = (
        _BOTH,
        "Frames are sampled at their true times even if the video's header has a missing or wrong frame count, as in "
        "a TS file or a trimmed MP4.",
        "A missing or wrong frame count in a video's header causes wrong frames, wrong timestamps or a crash.",
    )
    EXIF_ROTATION = (
        _BOTH,
        "With `exif_rotation: apply`, every photo is rotated upright according to its EXIF orientation.",
        "The EXIF orientation is applied only to images that are stored in a table.",
    )
    FAST_DECODING = (
        _BOTH,
        "With `decode: fast`, pixels may differ slightly from stock's, with a PSNR of at least 38 dB.",
        "There is no option for faster, approximate decoding.",
    )
    ORDER = (
        _BOTH,
        "Shuffling, sampling and random splits pick the same number of rows as stock, but not the same rows or the "
        "same order.",
        "The host picks and orders rows with its own random number generators.",
    )
    MIXING = (
        _BOTH,
        "Each dataset of a mixture gets exactly its share, and the shares apply only to training.",
        "The dataset of each row is drawn at random, so the shares are approximate. The shares also apply to "
        "evaluation.",
    )
    REPEATS = (
        _BOTH,
        "Validation rows are held out before any row is repeated, and only once for a dataset that is listed twice.",
        "Copies of a repeated row can be in both the training split and the validation split.",
    )
    EVALUATION = (
        _BOTH,
        "Every evaluation row counts exactly once, and evaluation rows are never packed.",
        "The rows of a short last evaluation batch weigh more than other rows, or are dropped.",
    )
    FOLDER_FILES = (
        LLAMAFACTORY,
        "The files of a folder are read in the order of their names, unless `split` takes a slice. Hidden files are "
        "ignored.",
        "The files of a folder are read in the file system's order, which decides the rows that `max_samples` keeps. "
        "A file with a name such as `a[1].jsonl` is not read.",
    )
    CLOUD_SPLIT = (
        LLAMAFACTORY,
        "A slice in `split` also applies to a dataset that is given by `cloud_file_name`.",
        "A slice in `split` is ignored for a dataset that is given by `cloud_file_name`.",
    )
    SEVERAL_VIDEOS = (
        LLAMAFACTORY,
        "Each video of a Qwen3-VL row has its own frame count and timestamps.",
        "All videos of a Qwen3-VL row get the frame count and timestamps of the first video.",
    )
    NEAT_PACKS = (
        LLAMAFACTORY,
        "`neat_packing` works for packs without images, and with any `cutoff_len`.",
        "In LLaMA-Factory 0.9.5, `neat_packing` crashes on packs without images, and with some values of `cutoff_len`.",
    )
    IMAGES_AND_VIDEOS = (
        LLAMAFACTORY,
        "If several ranks train or shard the vision tower of a Qwen model, a batch with both images and videos passes "
        "its videos to the model as images. The loss is unchanged.",
        "A batch with both images and videos calls the vision tower twice, so DDP crashes and ZeRO-3 hangs.",
    )
    TILE_ORDER = (
        LLAMAFACTORY,
        "In InternVL, each image and each video frame fills its own tokens, whatever the order of images and videos.",
        "In InternVL, a video that comes before an image in the same batch swaps pixels with that image.",
    )
    ROOM_TO_GENERATE = (
        LLAMAFACTORY,
        "Generation during training always has the token budget for an answer as long as the reference answer.",
        "Generation during training stops when the prompt and the answer together reach `cutoff_len`, and crashes on "
        "a prompt of that length.",
    )
    REJECTED_SIDE = (
        SWIFT,
        "If both sides of a preference pair have the same prompt, the rejected side gets the prompt's media, boxes "
        "and tools, and no other media.",
        "`rejected_messages` gets none of the chosen side's media, boxes and tools, and `rejected_response` gets all "
        "of them.",
    )
    VIDEO_AUDIO = (
        SWIFT,
        "The model gets the whole of each audio file. For a video, the model gets the audio of the segment that it "
        "sees, in sync with the frames.",
        "The model gets a video's whole audio track from its first sample, whichever segment the model sees. Some raw "
        "audio and MP3 files are misread.",
    )
    SAVED_VALIDATION = (
        SWIFT,
        "`args.json` names the file of held-out validation rows as `val_dataset`, so `swift infer` uses the same rows.",
        "`swift infer` draws the validation split again.",
    )

    def __init__(self, host: str, ours: str, stock: str) -> None:
        self.host = host
        self.ours = ours
        self.stock = stock

    def concerns(self, host: str) -> bool:
        """Returns whether the difference applies to this host."""
        return self.host in (_BOTH, host)

    @property
    def label(self) -> str:
        """The name that reports and docs show, such as "long row"."""
        return self.name.lower().replace("_", " ")
