import io
import os
import socket
import struct

import av
import numpy as np
import pytest
import soundfile

from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.errors import CancelledError, InvalidValueError
from tensorserve.models.audio import read_audio, wav_bytes
from tests.makers import DATA
from tests.processes import ROOT

SPEECH = soundfile.read(ROOT / "app" / "web" / "sample.wav", dtype="float32")[0]
CLIP = SPEECH[:30001]


def read(data, allow=None):
    return read_audio(io.BytesIO(data), allow)


def stored(name):
    return (DATA / "audio" / name).read_bytes()


def by_libsndfile(kind, subtype=None, channels=1, rate=22050):
    audio = CLIP[:, None] / np.arange(1, channels + 1)
    soundfile.write(file := io.BytesIO(), audio, rate, subtype, format=kind)
    return file.getvalue()


class Pipe:
    def __init__(self, file):
        self.write = file.write


def by_ffmpeg(kind, codec, piped=False, rate=48000, title=None, **options):
    file = io.BytesIO()
    with av.open(Pipe(file) if piped else file, "w", kind, container_options=options) as container:
        if title:
            container.metadata["title"] = title
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(CLIP[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("vbr_no_header.mp3", 4.1),
        ("joined.mp3", 4),
        ("chained.ogg", 4),
        ("piped.flac", 2),
        ("memo.m4a", 4.04),
        ("recorded.webm", 4.04),
    ],
)
def test_files_as_users_save_them_are_read_whole(name, seconds):
    audio, rate = read_audio(DATA / "audio" / name)
    assert len(audio) / rate == pytest.approx(seconds, abs=0.005)
    assert audio.std() == pytest.approx(SPEECH.std(), rel=0.2)


PLAIN = ["PCM_S8", "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"]
KINDS = "WAV WAVEX RF64 W64 FLAC AIFF AU CAF NIST AVR IRCAM PVF SVX PAF VOC".split()  # noqa: SIM905


@pytest.mark.parametrize("kind", KINDS)
def test_lossless_samples_equal_libsndfiles(kind):
    for subtype in soundfile.available_subtypes(kind).keys() & {*PLAIN, "ALAC_16", "ALAC_24"}:
        if (kind, subtype) == ("PAF", "PCM_24"):
            continue
        for channels in (1,) if kind == "SVX" else (1, 2):
            data = by_libsndfile(kind, subtype, channels)
            expected, expected_rate = soundfile.read(io.BytesIO(data), -1, 0, None, "float32", True)
            audio, rate = read(data)
            assert (rate, audio.dtype) == (expected_rate, np.float32)
            np.testing.assert_array_equal(audio, expected.mean(axis=1), subtype)


@pytest.mark.parametrize(
    ("kind", "subtype", "channels", "error"),
    [
        ("MP3", None, 2, 1e-5),
        ("OGG", "VORBIS", 8, 1e-5),
        ("OGG", "OPUS", 2, 1e-2),
        ("WAV", "PCM_24", 64, 1e-6),
        ("FLAC", "PCM_16", 8, 0),
        ("WAV", "IMA_ADPCM", 2, 0),
        ("WAV", "MS_ADPCM", 1, 2e-2),
        ("WAV", "GSM610", 1, 0),
        ("AIFF", "GSM610", 1, 0),
    ],
)
def test_lossy_and_many_channelled_files_are_close_to_libsndfiles(kind, subtype, channels, error):
    data = by_libsndfile(kind, subtype, channels, 48000)
    expected = soundfile.read(io.BytesIO(data), 10**5, dtype="float32", always_2d=True)[0]
    np.testing.assert_allclose(read(data)[0][:30001], expected.mean(axis=1)[:30001], 0, error)


@pytest.mark.parametrize("samples", [3000, 22050, 44100, 200_000])
def test_a_vorbis_file_has_exactly_its_length(samples):
    tone = 0.4 * np.sin(np.arange(samples) / 7)
    soundfile.write(file := io.BytesIO(), tone, 44100, format="OGG")
    np.testing.assert_allclose(read(file.getvalue())[0], tone, 0, 0.1)


@pytest.mark.parametrize("subtype", ["NMS_ADPCM_16", "G721_32"])
def test_encodings_that_ffmpeg_would_turn_into_noise_are_refused(subtype):
    with pytest.raises(InvalidValueError, match="not supported"):
        read(by_libsndfile("WAV", subtype))


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("wav", "pcm_s16le", {}),
        ("au", "pcm_s16be", {}),
        ("aiff", "pcm_s16be", {}),
        ("caf", "pcm_s16be", {}),
        ("flac", "flac", {}),
        ("mp3", "mp3", {}),
        ("mp2", "mp2", {}),
        ("adts", "aac", {}),
        ("ogg", "libopus", {}),
        ("ogg", "flac", {}),
        ("webm", "libopus", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_file_from_a_pipe_states_no_length_and_is_not_truncated(kind, codec, options):
    assert 0 <= len(read(by_ffmpeg(kind, codec, piped=True, **options))[0]) - len(CLIP) < 2500


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_of_unknown_size_is_read_to_its_end(size):
    data = wav_bytes(CLIP, 22050)
    np.testing.assert_array_equal(read(data[:40] + struct.pack("<I", size) + data[44:])[0], CLIP)


FILES = {
    **{kind: by_libsndfile(kind) for kind in ("WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST")},
    **{kind: by_libsndfile(kind) for kind in ("FLAC", "OGG", "MP3")},
    **{name: stored(name) for name in ("piped.flac", "memo.m4a", "recorded.webm")},
    **{name: stored(name) for name in ("vbr_no_header.mp3", "joined.mp3", "chained.ogg")},
    "AAC": by_ffmpeg("adts", "aac"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_refused(name):
    for share in (0.31, 0.6, 0.83, 0.97):
        with pytest.raises(InvalidValueError, match="truncated"):
            read(FILES[name][: int(share * len(FILES[name]))])


def test_an_mp3_cut_between_frames_is_short_of_its_count():
    with av.open(io.BytesIO(FILES["MP3"])) as container:
        cut = [packet.pos for packet in container.demux()][20]
    with pytest.raises(InvalidValueError, match=r"truncated.* 20 of"):
        read(FILES["MP3"][:cut])


@pytest.mark.parametrize("name", list(FILES)[7:])
def test_a_compressed_file_with_a_hole_is_refused(name):
    data, middle = FILES[name], len(FILES[name]) * 6 // 10
    with pytest.raises(InvalidValueError, match="damaged"):
        read(data[:middle] + bytes(600) + data[middle + 600 :])


@pytest.mark.parametrize("name", ["WAV", "OGG", "MP3", "memo.m4a", "recorded.webm"])
def test_joined_files_give_the_samples_of_each(name):
    np.testing.assert_array_equal(read(2 * FILES[name])[0], np.tile(read(FILES[name])[0], 2))


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
def test_joined_files_may_differ_in_rate_and_channels(kind):
    audio, rate = read(by_libsndfile(kind) + by_libsndfile(kind, channels=2, rate=44100))
    assert (len(audio), rate) == (3 * len(CLIP), 44100)


def test_tags_are_not_audio():
    # A cover picture may hold anything, even what looks like frames.
    cover = np.random.default_rng(0).bytes(14384) + FILES["MP3"][1000:3000]
    opening, closing = b"ID3\x03\0\0\0\x01\0\0" + cover, b"TAG" + b"caf\xe9".ljust(125)
    tagged = opening + FILES["MP3"] + closing
    np.testing.assert_array_equal(read(2 * tagged)[0], np.tile(read(FILES["MP3"])[0], 2))
    for name in ("FLAC", "OGG", "WAV"):
        np.testing.assert_array_equal(read(FILES[name] + closing)[0], read(FILES[name])[0])
    latin = by_ffmpeg("wav", "pcm_s16le", title="cafe").replace(b"cafe", b"caf\xe9")
    np.testing.assert_array_equal(read(latin)[0], CLIP)


@pytest.mark.parametrize(("table", "offset"), [(b"stsz", 12), (b"stsc", 16), (b"elst", 8)])
def test_an_mp4_with_false_counts_is_refused_before_its_index_is_built(table, offset):
    data = bytearray(FILES["memo.m4a"])
    struct.pack_into(">I", data, data.index(table) + offset, 30_000_000)
    with pytest.raises(InvalidValueError, match="lists more samples"):
        read(bytes(data))


def test_a_cover_picture_is_not_taken_for_a_table():
    box = struct.pack(">I4s", 8 + 16 + 9, b"data") + bytes(8) + b"stsz" + 13 * b"\xff"
    for name in (b"covr", b"free"):
        box = struct.pack(">I4s", 8 + len(box), name) + box
    np.testing.assert_array_equal(read(FILES["memo.m4a"] + box)[0], read(FILES["memo.m4a"])[0])


def with_data_reference(movie, path):
    """A QuickTime file whose track says that its samples are in another file."""
    name = str(path).encode()
    alias = bytes(10) + bytes(28) + bytes(12) + bytes([len(path.name)])
    alias += path.name.encode().ljust(63, b"\0") + bytes(16) + struct.pack(">HH", 1, 1) + bytes(16)
    alias += struct.pack(">HH", 2, len(name) + len(name) % 2) + name + bytes(len(name) % 2)
    entry = struct.pack(">I4sI", len(alias) + 16, b"alis", 0) + alias + b"\xff\xff\0\0"
    at = movie.index(b"dref") + 12
    changed = bytearray(movie[:at] + entry + movie[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = movie.rindex(box, 0, at) - 4
        size = int.from_bytes(movie[start : start + 4]) + len(entry) - 12
        changed[start : start + 4] = size.to_bytes(4)
    return bytes(changed)


def test_an_upload_opens_no_other_file_or_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    movie = by_ffmpeg("mov", "pcm_s16le")
    (tmp_path / "other.mov").write_bytes(movie)
    (tmp_path / "other.mp3").write_bytes(FILES["MP3"])
    others = [tmp_path / "other.mov", tmp_path / "other.mp3"]
    for other in others:
        os.utime(other, (0, 0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        uploads = {
            "reference.mov": with_data_reference(movie, others[0]),
            "list.ffconcat": b"ffconcat version 1.0\nfile other.mp3\n",
            "remote.ffconcat": f"ffconcat version 1.0\nfile {url}\n".encode(),
            "local.m3u8": playlist.format(others[1]).encode(),
            "remote.m3u8": playlist.format(url).encode(),
        }
        for name, upload in uploads.items():
            (tmp_path / name).write_bytes(upload)
            with pytest.raises(InvalidValueError):
                read_audio(tmp_path / name)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [other.stat().st_atime for other in others] == [0, 0]
    # The uploads do lead elsewhere, for a reader that follows them.
    for name, options in [("list.ffconcat", {}), ("reference.mov", {"enable_drefs": "1"})]:
        with av.open(str(tmp_path / name), container_options=options) as container:
            assert next(container.decode(audio=0)).samples


def test_the_limit_and_a_cancellation_stop_a_long_file_early():
    soundfile.write(file := io.BytesIO(), np.zeros(2**21, np.int16), 22050, format="FLAC")
    totals, cancellation = [], Cancellation()

    def refuse(total, added):
        raise MemoryError(total)

    def cancel(total, added):
        totals.append(total)
        cancellation.cancel()

    with pytest.raises(MemoryError) as refusal:
        read(file.getvalue(), refuse)
    token = current_cancellation.set(cancellation)
    with pytest.raises(CancelledError):
        read(file.getvalue(), cancel)
    current_cancellation.reset(token)
    assert totals == [*refusal.value.args] == [2**19]


@pytest.mark.parametrize("name", FILES)
def test_a_mangled_header_gives_samples_or_our_error(name):
    draw = np.random.default_rng(0)
    for _ in range(15):
        data = np.frombuffer(FILES[name], np.uint8).copy()
        data[draw.integers(-800 * (name == "memo.m4a"), 90, 3)] = draw.choice([0, 1, 127, 255], 3)
        try:
            audio, rate = read(data.tobytes())
        except InvalidValueError as error:
            assert error.field == "audio"
        else:
            assert (audio.ndim, audio.dtype, rate > 0) == (1, np.float32, True)
