"""Distinguishes a server or network outage from a single dead URL, or from one dead server among many."""

import json
import mmap
import zlib
from typing import NamedTuple

from vlm_data_plugin.errors import Outage
from vlm_data_plugin.storage.remote import fault_of, server_of

_SLOTS, _SLOT_BYTES = 256, 2**12
_CHECKSUM_BYTES = 4
_OTHERS = 3  # up to this many other servers are tested before the network counts as down

# The run waits for an unavailable server if that server has sent at least half of all files. A twentieth is enough
# once the server has sent 20 files, because its share is then unlikely to be due to chance.
_MOST, _MANY, _CONVINCING_FILES = 0.5, 0.05, 20


class _Witness(NamedTuple):
    """The last URL that was read from a server, and the approximate number of files that the server has sent."""

    url: str
    files: int


class ServerWatch:
    """Remembers the servers that have sent files during this run.

    Create the watch in the rank. Its memory is shared with every process that is forked from the rank. The memory has
    no lock, because a killed worker would never release one, so the counts are approximate. If two servers hash to the
    same slot, the server that sends more files keeps the slot.
    """

    def __init__(self) -> None:
        self._slots = mmap.mmap(-1, _SLOTS * _SLOT_BYTES)
        self._total = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def note(self, url: str) -> None:
        """Records that `url` has just been read successfully."""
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
        """Raises Outage if URLs that worked earlier now fail too. Call this method after `url` could not be read.

        If the server of `url` has sent a large share of the files, that server is tested. If not, the busiest other
        servers are tested, to find out whether the network is down.
        """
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
        """Returns the entry in a slot, or None if the slot is empty or only partly written."""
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
    """Raises Outage if `url`, which worked earlier in the run, now fails with a transient error."""
    fault = fault_of(url)
    if fault:
        raise Outage(f"{server_of(url)} is not serving files ({fault})") from None


def _slot_of(url: str) -> int:
    return zlib.crc32(server_of(url).encode(errors="surrogatepass")) % _SLOTS


def _checksum(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(_CHECKSUM_BYTES, "little")
