"""Protobuf's framing of a field of bytes, for content that should not be copied into a message."""

_LENGTH_DELIMITED = 2


def field_head(number: int, size: int) -> bytes:
    """The tag of a field numbered below 16, and its size, seven bits at a time."""
    head = bytearray([number << 3 | _LENGTH_DELIMITED])
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)
