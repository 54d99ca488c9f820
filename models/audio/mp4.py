"""A bound on the index that FFmpeg builds for an MP4.

It does so while opening the file, where it cannot be stopped, and it believes the file's counts:
10 KB can ask for gigabytes. It also finds tables in places where they do not belong, so they are
looked for by name in everything but the media.
"""

import re

import numpy as np

from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.models.audio.framing import damaged, mp4_boxes

_NAMES = re.compile(rb"(?=(stsz|stz2|trun|stsc|stco|co64|elst|cmov|covr....data))", re.DOTALL)
_PCM_SAMPLES_PER_PACKET = 1024


def with_bounded_index(data: bytes) -> bytes:
    """The file without its cover pictures, if its tables list no more than it can hold."""
    cleared = bytearray(data)
    listed = chunks = per_chunk = edits = 0

    def number(at: int) -> int:
        return int.from_bytes(cleared[at : at + 4])

    media = [(start, end) for name, start, end in mp4_boxes(data) if name == b"mdat"]
    edges = [0, *(edge for span in media for edge in span), len(data)]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        for found in _NAMES.finditer(cleared, start, end):
            check_cancelled()
            name, at = found[1][:4], found.start()
            if name == b"covr":
                # A picture may hold any of the names by chance.
                np.frombuffer(cleared, np.uint8)[at + 20 : min(end, at - 4 + number(at - 4))] = 0
            elif name == b"cmov":
                raise damaged("its MP4 index is compressed")
            elif name in (b"stsz", b"stz2", b"trun"):
                listed += number(at + (8 if name == b"trun" else 12))
            elif name == b"stsc":
                runs = min(number(at + 8), (len(data) - at - 12) // 12)
                if runs > 0:
                    table = np.frombuffer(cleared, ">u4", 3 * runs, at + 12)
                    per_chunk = max(per_chunk, int(table[1::3].max()))
            elif name == b"elst":
                edits = max(edits, number(at + 8))
            else:
                chunks += number(at + 8)
    # Each edit may list every packet again. An ordinary file has one or two.
    if max(listed, chunks * per_chunk // _PCM_SAMPLES_PER_PACKET) * max(1, edits - 1) > len(data):
        raise damaged(f"its MP4 index lists more samples than {len(data):,} bytes can hold")
    return bytes(cleared)
