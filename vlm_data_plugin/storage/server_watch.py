"""Tells a server that is away from one dead URL, and from one dead host among many."""

import json
import mmap
import zlib
from typing import NamedTuple

from vlm_data_plugin.errors import Outage
from vlm_data_plugin.storage.remote import fault_of, server_of

_SLOTS, _SLOT_BYTES = 256, 2**12
_CHECKSUM_BYTES = 4
_OTHERS = 3  # servers that are asked before the network is blamed

# A server is waited for if it has sent half of the files, or a twentieth of them once that is no chance.
_MOST, _MANY, _CONVINCING_FILES = 0.5, 0.05, 20


class _Witness(NamedTuple):
    """The latest URL that a server has sent, and about how many it has sent in all."""

    url: str
    files: int


class ServerWatch:
    """The servers that have sent files during this run.

    Make it in the rank. Its memory is shared with every process that is forked from there, and takes no lock that a
    killed worker could keep. So the counts are rough. Of two servers that want one slot, the busier keeps it.
    """

    def __init__(self) -> None:
        self._slots = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
        self._total = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def note(self, url: str) -> None:
        """Takes in a URL that has just been read."""
        self._total[0] += 1
        slot = _slot_of(url)
        held = self._read(slot)
        if held and server_of(held.url) == server_of(url):
            self._write(slot, _Witness(url, held.files + 1))
        elif held and held.files > 1:
            self._write(slot, _Witness(held.url, held.files - 1))
        else:
            self._write(slot, _Witness(url, 1))

    def require_server(self, url: str) -> None:
        """For a URL that could not be read. Raises Outage if those that have worked now fail too."""
        own = self._read(_slot_of(url))
        if own and server_of(own.url) == server_of(url) and self._is_worth_waiting_for(own):
            require_answer(own.url)
            return
        witnesses = filter(None, map(self._read, range(_SLOTS)))
        others = [witness for witness in witnesses if server_of(witness.url) != server_of(url)]
        busiest = sorted(others, key=lambda witness: -witness.files)[:_OTHERS]
        if len(busiest) > 1 and all(fault_of(witness.url) for witness in busiest):
            names = ", ".join(server_of(witness.url) for witness in busiest)
            raise Outage(f"The network is down: none of {names} answers") from None

    def _is_worth_waiting_for(self, witness: _Witness) -> bool:
        share = witness.files / self._total[0]
        return share >= (_MANY if witness.files >= _CONVINCING_FILES else _MOST)

    def _read(self, slot: int) -> _Witness | None:
        """None if it is empty, or half written."""
        data = self._slots[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES]
        text = data[_CHECKSUM_BYTES:].partition(b"\0")[0]
        return _Witness(*json.loads(text)) if text and data.startswith(_checksum(text)) else None

    def _write(self, slot: int, witness: _Witness) -> None:
        text = json.dumps(witness).encode()
        data = _checksum(text) + text + b"\0"
        if len(data) <= _SLOT_BYTES:
            self._slots[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(data)] = data

    def __deepcopy__(self, memo: object) -> "ServerWatch":
        return self


def require_answer(url: str) -> None:
    """For a URL that has worked. Raises Outage if it fails now, in a way that may pass."""
    fault = fault_of(url)
    if fault:
        raise Outage(f"{server_of(url)} is not serving files ({fault})") from None


def _slot_of(url: str) -> int:
    return zlib.crc32(server_of(url).encode(errors="surrogatepass")) % _SLOTS


def _checksum(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(_CHECKSUM_BYTES, "little")
