"""Finding, probing, decoding and resizing media, with faults turned into errors that name the file.

    finding.py       from the name in a record to a file, bytes or a download
    render.py        the shape of any media, and what to hand the host for a video
    images.py        an image's header, pixels and orientation
    blank_image.py   a black image, for counting tokens
    sound.py         a sound's length, and silence
    lazy_image.py    decoding an image late, and at half size where that is safe
    resizing.py      Pillow's resize, to the bit and sooner
    tiling.py        from bytes to a model's tiles or patches of floats
    kernels.py       calls kernels.c, the optional compiled code
    video_reader.py  a video's header, and chosen frames of it
    video_writer.py  blank videos, and seekable copies of real ones
    frame_cache.py   sampled, resized frames, kept for later epochs
    faults.py        which errors are a row's fault, and their wording
    patches.py       what we change in Pillow and PyAV

All of it runs in the workers, and in the rank (the trainer's process) when that loads a row itself, as in the
self-check.
"""
