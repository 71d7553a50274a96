"""Probing, decoding and resizing media, with faults turned into errors that name the file."""
