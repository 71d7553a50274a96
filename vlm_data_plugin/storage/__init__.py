"""Bytes from disks, archives and URLs, and the cache folder. It knows nothing of records or media.

    stored_file.py   a file on a disk or at a URL, and whether it has changed
    cache.py         indexes, downloads and other files that can be made again
    archive.py       members of a tar or zip file
    remote.py        URLs, through fsspec
    retries.py       trying a faltering read again
    disk_watch.py    whether a folder that has worked is away
    server_watch.py  whether a server that has worked is away
    scratch.py       temporary files in memory

All of it runs both in the rank (the trainer's process) and in the workers.
"""
