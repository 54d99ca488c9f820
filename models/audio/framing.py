"""Where an audio file's structure says that it ends.

FFmpeg plays what it can: it skips a damaged page, takes a cut for the end, and runs joined files
together with their padding. Each function here follows one container's framing, raises where that
breaks, and gives the offsets at which further files begin.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator

from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidValueError

UNKNOWN_SIZE = 0x7E00_0000
"""A program that writes to a pipe cannot go back to state a size, and states one above this."""


def truncated(evidence: str) -> InvalidValueError:
    return InvalidValueError(f"the audio file is truncated: {evidence}", "audio")


def damaged(evidence: str) -> InvalidValueError:
    return InvalidValueError(f"the audio file is damaged: {evidence}", "audio")


def _check_room(data: bytes, end: int, what: str) -> None:
    check_cancelled()
    if end > len(data):
        raise truncated(f"it ends at byte {len(data):,}, inside {what} that needs {end:,}")


def with_stated_size(data: bytes) -> bytes:
    """FFmpeg refuses an AIFF from a pipe, and takes the last packet of such a CAF for damage."""
    if data.startswith(b"FORM") and (at := data.find(b"SSND" + bytes(4), 0, 2**12)) > 0:
        whole, sound = (min(len(data) - start - 8, 2**31 - 1).to_bytes(4) for start in (0, at))
        return b"FORM" + whole + data[8 : at + 4] + sound + data[at + 8 :]
    if data.startswith(b"caff") and (at := data.find(b"data" + 8 * b"\xff", 0, 2**13)) > 0:
        return data[: at + 4] + (len(data) - at - 12).to_bytes(8) + data[at + 12 :]
    return data


def _riff(data: bytes) -> Iterator[int]:
    at = 12
    while at + 8 <= len(data):
        check_cancelled()
        name, size = struct.unpack_from("<4sI", data, at)
        if name == b"RIFF" and data.startswith(b"WAVE", at + 8):
            yield at
            size = 4
        elif name == b"data":
            if not 0 < size < UNKNOWN_SIZE:
                return
            _check_room(data, at + 8 + size, "a WAV's data")
        at += 8 + size + size % 2


def mp4_boxes(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and end of each box at the top level."""
    at = 0
    while at + 8 <= len(data):
        size, name = struct.unpack_from(">I4s", data, at)
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        size = size or len(data) - at
        # Some phones append data of their own.
        if size < 8 or not name.isalnum():
            return
        _check_room(data, at + size, "an MP4 box")
        yield name, at, at + size
        at += size


def _mp4(data: bytes) -> Iterator[int]:
    return (start for name, start, _ in mp4_boxes(data) if name == b"ftyp" and start)


_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _ogg_checksum(page: bytes) -> bytes:
    """zlib's CRC with the bits in the other order, and without its inversions."""
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    return (zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_REVERSED_BITS)


def _ogg(data: bytes) -> Iterator[int]:
    at, was_first, was_last = 0, True, False
    while at < len(data):
        if not b"OggS".startswith(data[at : at + 4]):
            if was_last and data.find(b"OggS", at) < 0:
                return
            raise damaged(f"there is no Ogg page at byte {at:,}")
        _check_room(data, at + 27, "an Ogg page")
        body = at + 27 + data[at + 26]
        end = body + sum(data[at + 27 : body])
        _check_room(data, end, "an Ogg page")
        if _ogg_checksum(data[at:end]) != data[at + 22 : at + 26]:
            raise damaged(f"the Ogg page at byte {at:,} fails its checksum")
        is_first = bool(data[at + 5] & 2)
        if is_first and not was_first:
            yield at
        at, was_first, was_last = end, is_first, bool(data[at + 5] & 4)


_EBML, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"


def _matroska(data: bytes) -> Iterator[int]:
    def field_end(start: int) -> int:
        _check_room(data, start + 1, "a Matroska element")
        if not data[start]:
            raise damaged(f"there is no Matroska element at byte {start:,}")
        return start + 9 - data[start].bit_length()

    at = 0
    while at < len(data):
        size_at = field_end(at)
        name, body = data[at:size_at], field_end(size_at)
        # A browser's recording leaves its segment's and clusters' sizes unknown: all ones.
        unknown = (1 << 7 * (body - size_at)) - 1
        size = int.from_bytes(data[size_at:body]) & unknown
        end = body if size == unknown else body + size
        _check_room(data, end, "a Matroska element")
        if name == _EBML and at:
            yield at
        at = body if name in (_SEGMENT, _CLUSTER) else end


# Kilobits per second, by whether it is MPEG-1 and by layer.
_LOW_BIT_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_BIT_RATES = {
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_BIT_RATES,
    (False, 3): _LOW_BIT_RATES,
}
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2-\xfe\xff]|ID3[\x02-\x04]\x00.[\x00-\x7f]{4}", re.DOTALL)
_FRAME_COUNT = re.compile(rb"\x00(?:Xing|Info)\x00\x00\x00[\x01\x03\x05\x07\x09\x0b\x0d\x0f]")
_CLOSING_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")


def _frame_size(data: bytes, at: int) -> int:
    """Of the MPEG audio frame that starts here, or 0."""
    header = int.from_bytes(data[at : at + 3])
    version, layer = header >> 11 & 3, 4 - (header >> 9 & 3)
    bit_rate, rate, padding = header >> 4 & 15, header >> 2 & 3, header >> 1 & 1
    if header >> 13 != 0x7FF or version == 1 or layer == 4 or bit_rate in (0, 15) or rate == 3:
        return 0
    bits = 1000 * _BIT_RATES[version == 3, layer][bit_rate - 1]
    hertz = (44100, 48000, 32000)[rate] // (4, 0, 2, 1)[version]
    if layer == 1:
        return 4 * (12 * bits // hertz + padding)
    return (72 if layer == 3 and version != 3 else 144) * bits // hertz + padding


def _next_frames(data: bytes, at: int) -> tuple[int, bool]:
    """Where frames go on, or the end, and whether an opening tag came before."""
    tagged = False
    while found := _FRAME_OR_TAG.search(data, at):
        check_cancelled()
        if found[0].startswith(b"ID3"):
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(found[0][6:])))
            at, tagged = found.end() + size, True
            _check_room(data, at, "an ID3 tag")
            continue
        # Any data has something that looks like one frame, but not like three in a row.
        at = end = found.start()
        for _ in range(3):
            size = _frame_size(data, end)
            end += size
            if not size or end == len(data):
                break
        if size:
            return at, tagged
        at += 1
    return len(data), tagged


def mp3_files(data: bytes) -> Iterator[slice]:
    """Each run of frames, without the tags around it."""
    at, _ = _next_frames(data, 0)
    while at < len(data):
        start, frames = at, 0
        count = _FRAME_COUNT.search(data, at, at + 44)
        while (size := _frame_size(data, at)) and not (
            frames and _FRAME_COUNT.search(data, at, at + 44)
        ):
            at, frames = at + size, frames + 1
            _check_room(data, at, "an MP3 frame")
        end, (at, tagged) = at, _next_frames(data, at)
        if end < at < len(data) and not tagged and not data.startswith(_CLOSING_TAGS, end):
            raise damaged(f"there is no MP3 frame at byte {end:,}")
        stated = int.from_bytes(data[count.end() : count.end() + 4]) if count else 0
        if frames < stated:
            raise truncated(f"it has {frames - 1:,} of the {stated:,} MP3 frames that it states")
        yield slice(start, end)


_JOINTS: dict[tuple[int, bytes], Callable[[bytes], Iterator[int]]] = {
    (0, b"RIFF"): _riff,
    (0, b"OggS"): _ogg,
    (0, _EBML): _matroska,
    (4, b"ftyp"): _mp4,
}


def joined_files(data: bytes) -> Iterator[slice]:
    """The files that lie end to end in `data`. MP3 has no signature, so it has `mp3_files`."""
    start = 0
    for (offset, signature), joints in _JOINTS.items():
        if data.startswith(signature, offset):
            for joint in joints(data):
                yield slice(start, joint)
                start = joint
    yield slice(start, None)
