"""Audio files to samples."""

import io
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import soxr
from av.container import InputContainer

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.models.audio import framing, mp4

_BLOCK_SAMPLES = 2**17
_MAX_JOINED_FILES = 10_000

_CONTAINERS = "wav,w64,flac,ogg,mp3,aac,matroska,aiff,caf,au,nistsphere,avr,epaf,iff,ircam,pvf,voc"
_CODECS = {
    *("flac", "alac", "vorbis", "opus", "aac", "mp1float", "mp2float", "mp3float"),
    *("mp1", "mp2", "mp3", "gsm", "gsm_ms", "adpcm_ms", "adpcm_ima_wav", "adpcm_ima_qt"),
    *(name for name in av.codecs_available if name.startswith("pcm_")),
}
_OPTIONS = {
    # Playlists and references name other files and URLs. No container here follows them, and with
    # no protocol allowed none could.
    "protocol_whitelist": "none",
    # Opening a file would otherwise decode some of its video.
    "codec_whitelist": ",".join(_CODECS),
    "max_streams": "64",
    # A 16-bit WAV would be searched for a disguised stream, which takes longer than reading it.
    "max_probe_packets": "1",
}
_STATE_THEIR_LENGTH = {"aiff", "au", "nistsphere", "wav"}


def read_audio(
    file: str | Path | BinaryIO, allow: Callable[[int, int], None] | None = None
) -> tuple[Array, int]:
    """Decode a whole audio file to mono float32, and give its sample rate.

    `allow` is told the total and the added bytes as they are decoded, and may raise.
    """
    size = 0

    def add(samples: int) -> None:
        nonlocal size
        size += 4 * samples
        if allow:
            allow(size, 4 * samples)

    # A header's length may be absent or false, so the limit is on what really comes out.
    blocks = []
    for block, rate in _blocks(
        Path(file).read_bytes() if isinstance(file, str | Path) else file.read()
    ):
        add(len(block))
        blocks.append((block, rate))
    if not blocks:
        raise InvalidValueError("the audio file is empty: it holds no samples", "audio")

    # Joined files may differ in rate.
    highest = max(rate for _, rate in blocks)
    pieces = []
    for rate, group in groupby(blocks, itemgetter(1)):
        run = [block for block, _ in group]
        if rate != highest:
            check_cancelled()
            add(sum(map(len, run)) * highest // rate)
            run = [soxr.resample(np.concatenate(run), rate, highest)]
        pieces += run
    return np.concatenate(pieces), highest


def _blocks(data: bytes) -> Iterator[tuple[Array, int]]:
    for part in _counted(framing.joined_files(data)):
        with _open(content := framing.with_stated_size(data[part])) as container:
            if container.format.name != "mp3":
                yield from _mixed_down(_frames(container, content))
                continue
        for run in _counted(framing.mp3_files(content)):
            with _open(content[run], "mp3") as container:
                yield from _mixed_down(_frames(container, content[run]))


def _counted(files: Iterator[slice]) -> list[slice]:
    found = list(islice(files, _MAX_JOINED_FILES + 1))
    if len(found) > _MAX_JOINED_FILES:
        raise InvalidValueError(f"the audio joins more than {_MAX_JOINED_FILES:,} files", "audio")
    return found


class _Upload(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """A damaged header can ask for any position, and FFmpeg expects -1 for a refusal."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


def _open(data: bytes, container: str | None = None) -> InputContainer:
    if not container and data.startswith(b"ftyp", 4):
        data, container = mp4.with_bounded_index(data), "mov"
    options = _OPTIONS | {"format_whitelist": container or _CONTAINERS}
    try:
        return av.open(_Upload(data), "r", container, container_options=options)
    except av.FFmpegError:
        raise InvalidValueError(
            "cannot read the audio: it is not WAV, FLAC, Ogg, MP3, AAC, MP4, WebM, AIFF or CAF, "
            "or its header is damaged",
            "audio",
        ) from None


def _audio_stream(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise InvalidValueError("cannot read the audio: the file has no audio track", "audio")
    stream = container.streams.audio[0]
    codec = stream.codec_context.name if stream.codec_context else "unknown"
    if codec not in _CODECS:
        raise InvalidValueError(
            f"cannot read the audio: its encoding ({codec}) is not supported; save it as FLAC",
            "audio",
        )
    if codec == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    elif (codec, container.format.name) in (("alac", "caf"), ("vorbis", "ogg")):
        # FFmpeg trims a CAF's last packet twice, and a short Ogg by the wrong amount.
        stream.codec_context.options = {"flags2": "+skip_manual"}
    return stream


def _frames(container: InputContainer, data: bytes) -> Iterator[av.AudioFrame]:
    stream, kind = _audio_stream(container), container.format.name
    rate, samples, at_end = stream.codec_context.sample_rate or 1, 0, False
    is_vorbis = (kind, stream.codec_context.name) == ("ogg", "vorbis")
    try:
        for number, packet in enumerate(container.demux(stream)):
            check_cancelled()
            at_end = (packet.pos or 0) + packet.size >= len(data)
            # From a pipe, a WAV or an AU has no size, so its last packet always seems short.
            if packet.is_corrupt and kind not in _STATE_THEIR_LENGTH:
                raise framing.truncated(f"it ends inside a packet, at {samples / rate:.2f} s")
            if kind == "flac" and (packet.pts or 0) - (stream.start_time or 0) > samples:
                raise framing.damaged(f"frames are missing at {samples / rate:.2f} s")
            for frame in packet.decode():
                if is_vorbis and number == 0:
                    continue  # It only primes the decoder.
                left = (stream.duration or 0) - samples
                samples += frame.samples
                yield _first(left, frame) if is_vorbis and 0 < left < frame.samples else frame
    except av.FFmpegError:
        fault = framing.truncated if at_end else framing.damaged
        raise fault(f"it cannot be decoded beyond {samples / rate:.2f} s") from None

    # Elsewhere the duration is FFmpeg's guess, or counts padding.
    if kind == "flac" or (
        kind in _STATE_THEIR_LENGTH and stream.codec_context.name.startswith("pcm_")
    ):
        stated = stream.duration or 0
        sample_bytes = (stream.codec_context.bit_rate or 0) // (8 * rate)
        if samples < stated and stated * sample_bytes < framing.UNKNOWN_SIZE:
            raise framing.truncated(f"it has {samples:,} of the {stated:,} samples that it states")


def _first(samples: int, frame: av.AudioFrame) -> av.AudioFrame:
    whole, frame.pts = av.AudioFifo(), None
    whole.write(frame)
    return whole.read(samples) or frame


def _mixed_down(frames: Iterator[av.AudioFrame]) -> Iterator[tuple[Array, int]]:
    """Frames are short, so they are gathered into blocks before NumPy sees them."""
    for (rate, channels, _), alike in groupby(
        frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels, frame.format.name)
    ):
        if rate <= 0:
            raise framing.damaged("it states no sample rate")
        gathered = av.AudioFifo()
        for frame in alike:
            frame.pts = None
            gathered.write(frame)
            if gathered.samples * channels >= _BLOCK_SAMPLES and (block := gathered.read()):
                yield _mono(block), rate
        if block := gathered.read():
            yield _mono(block), rate


def _mono(frame: av.AudioFrame) -> Array:
    stored: Array = frame.to_ndarray()
    if not frame.format.is_planar:
        stored = stored.reshape(frame.samples, -1).T
    # Samples that are not finite are refused later, by name.
    with np.errstate(all="ignore"):
        channels = stored.astype(np.float32, order="C")
        if stored.dtype.kind == "u":
            channels -= 128
        if stored.dtype.kind != "f":
            channels *= 2.0 ** (1 - 8 * stored.itemsize)
        return np.asarray(channels[0] if len(channels) == 1 else channels.mean(axis=0))
