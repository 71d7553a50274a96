"""Finds where the records of a JSON file begin, without parsing them. Each chunk is processed with numpy.

A scanner returns boundaries as rows of (byte offset, line number). A record extends from its boundary to the next
boundary, so the last boundary only marks the end of the last record.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

WHITESPACE = b" \t\r\n"
_NEWLINE, _QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE = b'\n"\\,{}'
_SQUARE_TO_CURLY = 0x20  # setting this bit turns `[` into `{` and `]` into `}`


class BrokenStructure(Exception):
    """The brackets or quotes of a JSON file are broken, so the records after some line cannot be separated."""


class Scanner(Protocol):
    """Finds record boundaries in the chunks of one file, which must be passed in order.

    A chunk may end at any byte. Both methods may raise BrokenStructure.
    """

    line: int  # the number of the line on which the next chunk starts

    def feed(self, chunk: bytes, offset: int) -> Integers:
        """Returns the boundaries in a chunk that starts at byte `offset` of the file."""

    def finish(self, size: int) -> Integers:
        """Returns the boundary that ends the last record, unless `feed` returned it. `size` is the file's size."""


class LineScanner:
    """A scanner for JSONL, in which each line that is not blank is one record."""

    def __init__(self) -> None:
        self.line = 1
        self._line_has_record = False  # whether a boundary was already returned for the last chunk's unfinished line

    def feed(self, chunk: bytes, offset: int) -> Integers:
        data = np.frombuffer(chunk, np.uint8)
        newlines = np.flatnonzero(data == _NEWLINE)
        starts, stops = np.append(0, newlines + 1), np.append(newlines, len(data))
        filled = starts < stops
        # Only a line that starts with whitespace can be blank, so the other lines need no check.
        starts_blank = data[starts[filled]] <= ord(" ")
        for i in np.flatnonzero(filled)[starts_blank]:
            filled[i] = bool(chunk[starts[i] : stops[i]].strip(WHITESPACE))
        begins = filled.copy()
        if self._line_has_record:
            begins[0] = False
        if len(newlines):
            self._line_has_record = False
        self._line_has_record |= bool(filled[-1])
        found = np.column_stack([starts[begins] + offset, np.flatnonzero(begins) + self.line])
        self.line += len(newlines)
        return found

    def finish(self, size: int) -> Integers:
        return np.array([[size, self.line]])


class ArrayScanner:
    """A scanner for a JSON array, in which a record starts after the opening bracket and after each top-level comma.

    The bytes of a record include the comma or the closing bracket that follows the record.
    """

    _END_DEPTH = 0  # once a bracket closes to this nesting depth, only whitespace may follow

    def __init__(self) -> None:
        self.line = 1
        self._depth = 0
        self._in_string = False
        self._escaping = False  # whether the last chunk ended with a backslash that escapes the next byte
        self._closed = False

    def feed(self, chunk: bytes, offset: int) -> Integers:
        if self._closed:
            self._refuse_more(chunk, self.line)
            return np.empty((0, 2), np.int64)
        data = np.frombuffer(chunk, np.uint8)
        in_string = self._strings(chunk, data)
        folded = data | _SQUARE_TO_CURLY
        # Find the brackets and commas outside strings. On booleans, `a > b` is `a & ~b` in one pass.
        marks = np.flatnonzero(((folded == _OPEN) | (folded == _CLOSE) | (data == _COMMA)) > in_string)
        kinds = folded[marks]
        steps = (kinds == _OPEN).astype(np.int64) - (kinds == _CLOSE)  # 1 opens, -1 closes, 0 is a comma
        depths = self._depth + np.cumsum(steps)  # the nesting depth just after each bracket or comma
        boundaries = self._boundaries(marks, steps, depths)

        newlines = np.flatnonzero(data == _NEWLINE)
        broken = in_string[newlines]
        if broken.any():
            raise BrokenStructure(f"a string is not closed on line {self.line + broken.argmax()}")
        ends = marks[depths == self._END_DEPTH]
        if len(ends):
            self._closed = True
            self._refuse_more(chunk[ends[0] + 1 :], self.line + int(np.searchsorted(newlines, ends[0])))
        found = np.column_stack([boundaries + offset, np.searchsorted(newlines, boundaries) + self.line])
        self.line += len(newlines)
        self._depth += int(steps.sum())
        return found

    def finish(self, size: int) -> Integers:
        if not self._closed:
            raise BrokenStructure(f"the file ends on line {self.line} before the array is closed")
        return np.empty((0, 2), np.int64)

    def _boundaries(self, marks: Integers, steps: Integers, depths: Integers) -> Integers:
        opens_or_separates = (depths == 1) & (steps >= 0)
        closes = depths == 0
        return np.asarray(marks[opens_or_separates | closes] + 1)

    def _strings(self, chunk: bytes, data: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Returns a mask of the bytes that are inside a string, which are the bytes after an odd number of quotes.

        The quotes are counted 64 bytes at a time.
        """
        padding = -len(data) % 64
        is_quote = np.zeros(len(data) + padding, np.bool_)
        np.equal(data, _QUOTE, out=is_quote[: len(data)])
        if self._escaping or _BACKSLASH in chunk:
            is_quote[self._escaped(data)] = False
        # Pack one bit per byte into 64-bit words. After six shifts, each bit is the XOR of its word's bits up to there.
        odd = np.packbits(is_quote, bitorder="little").view("<i8")
        for shift in 1, 2, 4, 8, 16, 32:
            odd ^= odd << shift
        # A word's top bit is now the parity of the whole word, and that parity carries into the following words.
        carried = np.bitwise_xor.accumulate(np.append(-int(self._in_string), odd >> 63))  # all ones or all zeros
        self._in_string = bool(carried[-1])
        odd ^= carried[:-1]
        return np.unpackbits(odd.view(np.uint8), count=len(data), bitorder="little").view(np.bool_)

    def _escaped(self, data: NDArray[np.uint8]) -> Integers:
        """Returns the indexes of the bytes that a backslash escapes."""
        backslashes = np.flatnonzero(data == _BACKSLASH)
        if self._escaping:
            backslashes = np.append(-1, backslashes)
        # In a run of backslashes the first, third and so on escape the byte that follows them.
        begins_run = np.diff(backslashes, prepend=-3) > 1  # -3 is not adjacent to any index, not even to -1
        run_starts = backslashes[begins_run][np.cumsum(begins_run) - 1]
        escaped = backslashes[(backslashes - run_starts) % 2 == 0] + 1
        self._escaping = bool(len(escaped) and escaped[-1] == len(data))
        return np.asarray(escaped[escaped < len(data)])

    @staticmethod
    def _refuse_more(rest: bytes, line: int) -> None:
        if rest.strip(WHITESPACE):
            raise BrokenStructure(f"more text follows the last bracket on line {line}")


class ObjectScanner(ArrayScanner):
    """A scanner for consecutive JSON objects that may each span several lines, as `jq` writes them."""

    _END_DEPTH = -1

    def finish(self, size: int) -> Integers:
        if self._depth:
            raise BrokenStructure(f"its brackets do not match by line {self.line}")
        return np.array([[size, self.line]])

    def _boundaries(self, marks: Integers, steps: Integers, depths: Integers) -> Integers:
        return np.asarray(marks[(depths == 1) & (steps > 0)])
