"""A point's key: what makes two trials the same, in bytes that sort as a table of trials should.

Keys are stored, so a change here would run every finished trial again. A test pins them.
"""

import hashlib
import struct
from typing import Any

SORTED_BYTES = 1000  # PostgreSQL's indexes take about 2,700


def encode(value: Any, named: bool = True) -> bytes:
    """The same for 1 and 1.0, and for any order of a mapping's keys."""
    if isinstance(value, str):
        return b"\4" + value.encode() + b"\0"
    if isinstance(value, dict):
        pairs = ((encode(name) if named else b"") + encode(value[name], named) for name in sorted(value))
        return b"\6" + b"".join(pairs) + b"\0"
    if isinstance(value, list):
        return b"\5" + b"".join(encode(item, named) for item in value) + b"\0"
    if value is None or isinstance(value, bool):
        return b"\1" if value is None else b"\2" + bytes([value])
    bits = int.from_bytes(struct.pack(">d", value + 0.0))  # the sum turns -0.0 into 0.0
    ordered = bits ^ (2**64 - 1 if value < 0 else 2**63)
    return b"\3" + ordered.to_bytes(8) + (b"" if value + 0.0 == value else b"\7%d\0" % value)


def point_key(context: str, params: dict[str, Any]) -> bytes:
    digest = hashlib.blake2b(encode([context, params]), digest_size=12).digest()
    return encode(context) + encode(params, named=False)[:SORTED_BYTES] + digest


def span(context: str) -> tuple[bytes, bytes]:
    """All keys of a context lie between these two."""
    return encode(context), encode(context) + b"\xff"
