import functools
import http.server
import os
import pickle
import shutil
import threading
import zipfile
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorserve import WaveFlow
from tensorserve.kernels.errors import ModelError
from tensorserve.models.repository import layout
from tensorserve.models.waveflow.importer import import_waveflow, read_checkpoint
from tests.makers import DATA

SOURCE = DATA / "waveflow" / "g8_c8"
CONFIG = (SOURCE / "config.yaml").read_text()
STATE = pickle.loads((SOURCE / "model.pdparams").read_bytes())
EXPECTED = read_checkpoint(str(SOURCE))


def checkpoint(folder, state=STATE, config=CONFIG, protocol=4):
    (folder / "step-10.pdparams").write_bytes(pickle.dumps(state, protocol))
    if config is not None:
        (folder / "config.yaml").write_bytes(config.encode())
    return str(folder)


def assert_same_model(source):
    config, weights = read_checkpoint(source)
    assert config == EXPECTED[0]
    np.testing.assert_equal(weights, EXPECTED[1])


def test_a_zip_by_path_and_by_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "voice.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(SOURCE / "config.yaml", "voice/config.yaml")
        archive.write(SOURCE / "model.pdparams", "voice/step-2000000.pdparams")
        archive.writestr("voice/step-9.pdparams", "an older step")
        archive.writestr("__MACOSX/voice/._config.yaml", "x")
        archive.writestr("../escaped", "x")
    assert_same_model(str(tmp_path / "voice.zip"))
    assert not (tmp_path.parent / "escaped").exists()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.handle_request).start()
        assert_same_model(f"http://127.0.0.1:{site.server_port}/voice.zip")


def test_other_ways_of_saving(tmp_path):
    pairs = OrderedDict((key, ("param_0", value)) for key, value in STATE.items())
    assert_same_model(checkpoint(tmp_path, {"epoch": 1, "main_params": pairs}, protocol=2))
    partial = "\ufeffmodel:\r\n  channels: 8\r\n  n_flows: 4\r\n  n_group: 8\r\n"
    assert_same_model(checkpoint(tmp_path, EXPECTED[1], partial))


class Payload:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": None}, "config.yaml"),
        ({"config": CONFIG.replace("channels: 8", "channels: 16")}, "has the shape"),
        ({"config": CONFIG.replace("n_flows: 4", "n_flows: 6")}, "missing"),
        ({"config": CONFIG.replace("n_flows: 4", "n_flows: 2")}, "extra"),
        ({"config": CONFIG.replace("n_flows: 4", "n_flows: 3")}, "n_flows"),
        ({"config": CONFIG.replace("n_group: 8", "n_group: 16")}, "trained with n_group 8"),
        ({"config": CONFIG.replace("hop_length: 256", "hop_length: 300")}, "multiply to 256"),
        ({"config": "n_channels: 64\nkernel_h: 3"}, "Parakeet 0.1"),
        ({"state": STATE | {"encoder.0.bias": np.float32([np.nan])}}, "finite"),
        ({"state": STATE | {"encoder.0.bias": np.array([{}])}}, "not numbers"),
        ({"state": {"x": Payload()}}, "getpid"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        import_waveflow(checkpoint(tmp_path, **changes), tmp_path / "repository" / "voice")
    assert not (tmp_path / "repository").exists()


def test_simultaneous_imports_each_get_a_version(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        written = pool.map(lambda n: layout.write_version(tmp_path, {"n": b"%d" % n}), range(16))
        assert [int((path / "n").read_text()) for path in written] == list(range(16))
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == list(range(1, 17))


def test_format_1_opens_and_a_later_format_is_named(tmp_path):
    case = np.load(DATA / "waveflow" / "protocol2_g16_c4" / "case.npz")
    stored = shutil.copytree(DATA / "format_1" / "voice", tmp_path / "voice")
    np.testing.assert_allclose(
        WaveFlow.load(stored).synthesize(case["mel"], case["z"]), case["audio"], 0, 1e-4
    )
    (stored / "1" / "model.json").write_text('{"format_version": 2}')
    with pytest.raises(ModelError, match="format_version 2"):
        WaveFlow.load(stored)
