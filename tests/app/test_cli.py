import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from tensorserve import WaveFlow, __version__
from tensorserve.cli import app
from tests.makers import DATA, random_mel
from tests.processes import ROOT


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_vocode_from_a_mel_and_from_audio(tmp_path, repository):
    np.save(tmp_path / "mel.npy", random_mel(9))
    model = repository / "golden"
    assert (
        run(
            "vocode", tmp_path / "mel.npy", tmp_path / "a.wav", "--model", model, "--seed", 1
        ).exit_code
        == 0
    )
    expected = WaveFlow.load(model).synthesize(random_mel(9), seed=1).clip(-1, 1)
    np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], expected, 0, 1e-4)
    assert run("vocode", tmp_path / "a.wav", tmp_path / "b.wav").exit_code == 0
    assert soundfile.info(tmp_path / "b.wav").frames == 8 * 256 - 272


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("transposed.npy", "out.wav", "transposed"),
        ("text.wav", "out.wav", "cannot read the audio"),
        ("absent.wav", "out.wav", "No such file"),
        ("two.npz", "out.wav", "one named mel"),
        ("db.npy", "out.wav", "mel_scale"),
        ("text.wav", "text.wav", "overwrite"),
    ],
)
def test_vocode_explains_bad_input(tmp_path, source, target, cause):
    np.save(tmp_path / "transposed.npy", random_mel(9).T)
    (tmp_path / "text.wav").write_text("not audio")
    np.savez(tmp_path / "two.npz", random_mel(9), random_mel(9))
    np.save(tmp_path / "db.npy", random_mel(9) * 8.686)
    result = run("vocode", tmp_path / source, tmp_path / target)
    assert (result.exit_code, cause in result.output) == (1, True)
    assert not (tmp_path / "out.wav").exists()


def test_vocode_takes_an_npz_and_other_scales(tmp_path):
    mel = random_mel(5).clip(-11)
    np.savez(tmp_path / "only.npz", mel)
    np.savez_compressed(tmp_path / "named.npz", audio=np.zeros(9), mel=np.exp(mel)[None])
    expected = WaveFlow.load().synthesize(mel, seed=1).clip(-1, 1)
    for name, scale in [("only.npz", "ln"), ("named.npz", "linear")]:
        result = run(
            "vocode", tmp_path / name, tmp_path / "a.wav", "--seed=1", "--mel-scale", scale
        )
        assert result.exit_code == 0
        np.testing.assert_allclose(soundfile.read(tmp_path / "a.wav")[0], expected, 0, 1e-3)
    result = run("vocode", tmp_path / "a.wav", tmp_path / "b.wav", "--mel-scale", "db")
    assert (result.exit_code, "a.wav is audio" in result.output) == (1, True)


def test_vocode_in_int8(tmp_path):
    np.save(tmp_path / "mel.npy", mel := random_mel(5))
    result = run("vocode", tmp_path / "mel.npy", tmp_path / "a.wav", "--seed=1", "--precision=int8")
    assert result.exit_code == 0
    model, written = WaveFlow.load(), soundfile.read(tmp_path / "a.wav")[0]
    expected = model.synthesize(mel, seed=1, precision="int8").clip(-1, 1)
    assert abs(written - expected).max() < 1e-4 < abs(written - model.synthesize(mel, seed=1)).max()


def test_vocode_is_as_loud_as_its_input(tmp_path):
    speech, rate = soundfile.read(ROOT / "app" / "web" / "sample.wav", 8000, 8000)
    soundfile.write(tmp_path / "quiet.wav", speech / 30, rate)
    soundfile.write(tmp_path / "zeros.wav", speech * 0, rate)
    for source in [*tmp_path.iterdir(), DATA / "audio" / "dithered_silence.wav"]:
        assert run("vocode", source, tmp_path / "out.wav").exit_code == 0
        level = soundfile.read(tmp_path / "out.wav")[0].std()
        assert level == pytest.approx(soundfile.read(source)[0].std(), rel=0.01, abs=5e-6)


def test_version():
    assert run("--version").output == f"tensorserve {__version__}\n"
