"""Reads bytes from disks, archives and URLs, and manages the cache folder. Records and media are handled elsewhere.

    stored_file.py   describes a file on a disk or at a URL, and detects changes to the file
    cache.py         stores indexes, downloads and other files that can be rebuilt
    archive.py       reads the members of a tar or zip file
    remote.py        reads URLs through fsspec
    outages.py       retries a failed read, and decides whether the file or its storage is at fault
    scratch.py       creates temporary files in memory

All of these modules run both in the rank (the trainer's process) and in the workers.
"""
