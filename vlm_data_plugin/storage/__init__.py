"""Reads bytes from disks, archives and URLs, and manages the cache folder. Records and media are handled elsewhere.

    stored_file.py   describes a file on a disk or at a URL, and detects changes to the file
    cache.py         stores indexes, downloads and other files that can be rebuilt
    archive.py       reads the members of a tar or zip file
    remote.py        reads URLs through fsspec
    retries.py       retries a read after a transient error
    disk_watch.py    detects that a folder which worked earlier in the run is now unavailable
    server_watch.py  detects that a server which worked earlier in the run is now unavailable
    scratch.py       creates temporary files in memory

All of these modules run both in the rank (the trainer's process) and in the workers.
"""
