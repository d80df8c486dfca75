"""The lines in a text file's bytes. A line ends with LF, CRLF or CR."""

import re
from collections.abc import Iterator

import numpy as np

from workers.workloads.tables.files import Stream
from workers.workloads.tables.share import TableError

MOST_LINE_BYTES = 16 << 20

# An empty row has only delimiters, quotes and padding. The last two bytes are a no-break space.
BLANK = b'\t;|,: "\r\n\x0c\x1a\xc2\xa0'
_IS_BLANK = np.isin(np.arange(256), list(BLANK))
_LINE_END = re.compile(rb"\r\n?|\n")


def finish_line(file: Stream) -> bytes:
    """Read up to the start of the next line."""
    line = bytearray()
    while ahead := file.peek(1):
        end = _LINE_END.search(ahead)
        line += file.read(end.end() if end else len(ahead))
        if end:
            return bytes(line + file.read(1) if line.endswith(b"\r") and file.peek(1).startswith(b"\n") else line)
        if len(line) > MOST_LINE_BYTES:
            raise TableError(f"has a line of more than {MOST_LINE_BYTES >> 20} MiB")
    return bytes(line)


def whole_lines(file: Stream, block_bytes: int, last_byte: int) -> Iterator[bytes]:
    """Blocks of lines from where the file stands, through the line that holds `last_byte`."""
    while (left := last_byte - file.tell()) >= 0 and (block := file.read(min(block_bytes, left)) + finish_line(file)):
        yield block


def count_rows(block: bytes) -> tuple[int, int]:
    """How many lines are not empty, and how many there are."""
    codes = np.frombuffer(block, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in block:
        ends[:-1] |= (codes[:-1] == ord("\r")) & ~ends[1:]
    ends[-1] = True
    if block[0] not in BLANK and not (ends[:-1] & (codes[1:] - ord("-") > ord("9") - ord("-"))).any():
        lines = int(np.count_nonzero(ends))  # each starts as a number does
        return lines, lines
    lasts = np.flatnonzero(ends)
    firsts = np.concatenate(([0], lasts[:-1] + 1))
    # Nearly every row shows something near one of its ends, so few lines are looked at whole.
    doubted = np.flatnonzero(_IS_BLANK.take(codes.take(firsts)))
    for back in (1, 2, 3):
        doubted = doubted[_IS_BLANK.take(codes.take(np.maximum(lasts[doubted] - back, firsts[doubted])))]
    spans = zip(firsts[doubted].tolist(), lasts[doubted].tolist(), strict=True)
    return len(lasts) - sum(not block[first : last + 1].strip(BLANK) for first, last in spans), len(lasts)


def without_empty_rows(block: bytes) -> bytes:
    return b"\n".join([line for line in block.splitlines() if line.strip(BLANK)])


def squeeze(block: bytes) -> bytes:
    """With one space between cells and none around a line."""
    block = block.replace(b"\t", b" ")
    codes = np.frombuffer(block, np.uint8)
    surplus = codes == ord(" ")
    surplus[:-1] &= codes[1:] <= ord(" ")
    if surplus.any():
        codes = codes[~surplus]
    leading = codes == ord(" ")
    leading[1:] &= codes[:-1] < ord(" ")
    return (codes[~leading] if leading.any() else codes).tobytes()
