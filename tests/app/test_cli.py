import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from tensorserve import WaveFlow
from tensorserve.cli import app
from tests.makers import random_mel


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
        ("text.wav", "text.wav", "overwrite"),
    ],
)
def test_vocode_explains_bad_input(tmp_path, source, target, cause):
    np.save(tmp_path / "transposed.npy", random_mel(9).T)
    (tmp_path / "text.wav").write_text("not audio")
    result = run("vocode", tmp_path / source, tmp_path / target)
    assert (result.exit_code, cause in result.output) == (1, True)
    assert not (tmp_path / "out.wav").exists()
