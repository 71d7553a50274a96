"""Finds, probes, decodes and resizes media, and turns failures into errors that name the file.

    finding.py       resolves the name in a record to a file, to bytes or to a download
    render.py        probes media of any kind, and prepares a video for the host
    images.py        reads an image's header, pixels and orientation
    appearance.py    converts transparent and 16-bit images to what a screen shows
    blank_image.py   provides a black image for counting tokens
    audio.py         measures the length of audio, and writes WAV files
    lazy_image.py    decodes an image late, and at half size where that is safe
    resizing.py      resizes faster than Pillow, with identical pixels
    tiling.py        converts bytes to the float tiles or patches that a model takes
    kernels.py       calls the optional compiled code
    kernels.c        holds the compiled loops for resizing and tiling
    video_reader.py  reads a video's header, and decodes selected frames
    video_writer.py  writes blank videos, and seekable copies of real videos
    frame_cache.py   keeps sampled, resized frames for later epochs
    faults.py        decides which errors are a row's fault, and words their messages
    patches.py       lists and applies the plugin's changes to Pillow and PyAV

This code runs in the workers. It also runs in the rank (the trainer's process) when the rank loads a row itself, as in
the self-check.
"""
