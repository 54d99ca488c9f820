"""Every kind of model can be tried, and what is shown is what was asked for."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile

import tensorserve
from tensorserve.http.pages import WEB
from tests.browsers import KEY, execute, expect
from tests.makers import write_scaler

pytestmark = pytest.mark.extended


def saved(path, array):
    np.save(path, array)
    return path


def write_clip(path, seconds):
    speech, rate = soundfile.read(WEB / "sample.wav")
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for second in np.resize(speech, (seconds, rate)):
            file.write(second)
    return path


def test_every_task_of_every_model_starts_with_values_that_work(user, server):
    for model in server.get("/v1/models").json()["models"]:
        if model["name"] in ("broken", "late", "waits_for_two"):
            continue
        user.open(model["name"])
        # A text model's bare network needs a cache that fits its other inputs.
        for task in ["generate"] if "generate" in model["tasks"] else model["tasks"]:
            if len(model["tasks"]) > 1:
                user.page.get_by_role("link", name=task, exact=True).click()
                user.sees(".heading [aria-current]", task)
            if model["name"] == "image":
                user.press("Fill with ones")
            user.run()
            assert re.match(r"\d+ ms", user.find(".timing").inner_text()), (model, task)
            assert "`" not in user.find("form:visible").inner_text()


def test_typed_values_and_files_give_the_same_exact_numbers(user, tmp_path):
    user.open("mixed")
    user.sees("section form", "float16, shape (any, 2).")
    expected = ["[9007199254740993]", "[[-0.5, NaN]]", "false"]
    user.run(count="[9007199254740993]", x="[[.5 nan]]", flag="True")
    assert user.printed() == expected
    answer = json.loads(user.save("typed.infer.json", tmp_path).read_text())
    assert answer["same"]["data"] == [2**53 + 1]

    inputs = {"count": [2**53 + 1], "x": np.float16([[0.5, np.nan]]), "flag": True}
    np.savez_compressed(tmp_path / "all.npz", **inputs)
    user.run(tmp_path / "all.npz")
    assert user.printed() == expected
    assert np.load(user.save("all.infer.npz", tmp_path))["same"] == [2**53 + 1]

    user.open("echo")
    user.run(words='<b>é</b>\n"two", 2')
    assert json.loads(user.printed()[0]) == ["<b>é</b>", '"two", 2']


def test_a_recording_brings_its_own_rate(user, tmp_path):
    soundfile.write(tmp_path / "low.flac", np.sin(np.arange(8000) / 5) / 2, 8000)
    user.open("waveflow")
    user.page.get_by_role("link", name="mel", exact=True).click()
    user.run(tmp_path / "low.flac", sample_rate="22050")
    assert len(np.load(user.save("low.mel.npz", tmp_path))["audio"]) == pytest.approx(
        22050, abs=600
    )


def test_an_older_version_can_be_chosen(user):
    user.open("versioned")
    user.run(x="[[1, 2]]")
    assert user.printed() == ["[[20.0, 40.0]]"]
    user.find(".heading select").select_option("1")
    expect(user.find(".outdated")).to_be_visible()
    user.run()
    assert user.printed() == ["[[10.0, 20.0]]"]
    user.sees(".request", "versioned version 1")


def test_a_pipeline_shows_its_steps(user):
    user.open("chain")
    user.run(x="1 2\n3 4")
    assert user.printed() == ["[42.0, 86.0]"]
    user.sees(".result table", re.compile(r"scale[\d.]+ mseinsum[\d.]+ ms"))


def test_text_streams_and_its_snippet_repeats_it(user, server, tmp_path):
    user.open("writer")
    user.run(prompt="It's", max_new_tokens="30", min_new_tokens="30", do_sample="true")
    user.sees(".result", "30 tokens; finish_reason: length")
    seed = int(re.search(r"seed = (\d+)", user.find(".request").inner_text())[1])
    asked = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": True, "seed": seed}
    whole = server.post("/v1/models/writer/generate", json={"prompt": "It's", **asked}).json()
    assert user.printed() == [whole["text"]]
    assert user.find("pre.text").evaluate("text => text.childNodes.length") > 1
    assert user.save("generated.txt", tmp_path).read_bytes().decode() == whole["text"]
    for command in user.snippets():
        lines = execute(command, tmp_path).stdout.split("\n")
        events = [json.loads(line.removeprefix("data:")) for line in lines if line]
        assert "".join(event["text"] for event in events) == whole["text"]


def test_the_list_shows_broken_models_and_follows_loads(user, server):
    reason = next(m for m in server.get("/v1/models").json()["models"] if m["name"] == "broken")
    user.find("#models .broken a", has_text="broken").click()
    user.sees("section > .error", reason["reason"])

    write_scaler(server.repository / "late", 3)
    server.post("/v2/repository/models/late/load").raise_for_status()
    user.open("late")
    user.fill(x="[[5, 6]]")
    server.post("/v2/repository/models/late/unload").raise_for_status()
    user.sees("section > .error", "not served: unloaded")
    server.post("/v2/repository/models/late/load").raise_for_status()
    expect(user.find("section > .error")).to_be_hidden()
    user.run()
    assert user.printed() == ["[[15.0, 18.0]]"]
    server.post("/v2/repository/models/late/unload").raise_for_status()
    shutil.rmtree(server.repository / "late")


def test_a_new_run_replaces_one_that_is_under_way(user, tmp_path):
    user.open("waveflow")
    user.start(write_clip(tmp_path / "long.ogg", 35))
    user.page.wait_for_selector("article:has(audio) progress[value]")
    user.run(write_clip(tmp_path / "short.wav", 1))
    user.sees(".request", re.compile(r"on short\.wav .*seed = \d+"))
    assert "long" not in user.find("article").text_content()
    audio, rate = soundfile.read(user.save("short.synthesize.wav", tmp_path))
    assert 0.9 < len(audio) / rate <= 1
    for command in user.snippets():
        assert execute(command, tmp_path).returncode == 0
        assert np.array_equal(soundfile.read(tmp_path / "short.synthesize.wav")[0], audio)
        (tmp_path / "short.synthesize.wav").unlink()


def test_cancelling_stops_the_work_on_the_server(user, server):
    user.open("waits_for_two")
    user.start(index="[7]")
    user.sees(".working", re.compile(r"[1-9]\.\d s"))
    user.press("Cancel")
    user.sees(".timing", "Cancelled")
    user.start(index="[8]")
    user.sees(".working", re.compile(r"[1-9]\.\d s"))
    # Had the first stayed in the queue, the second would have run with it.
    server.post("/v1/models/waits_for_two/infer", json={"index": [1]}).raise_for_status()
    user.sees(".result pre", "[16.0]")


def test_a_shuffle_names_its_seed_and_the_snippets_agree(user, tmp_path):
    user.open("shuffle_dim")
    user.run(x=str(list(range(20))), axis="0")
    shown = json.loads(user.printed()[0])
    seed = int(re.search(r"seed = (\d+)", user.find(".request").inner_text())[1])
    assert shown == tensorserve.shuffle_dim(np.arange(20), 0, seed=seed).tolist()
    for command in user.snippets():
        assert json.loads(execute(command, tmp_path).stdout)["output"]["data"] == shown

    user.fill(seed=str(2**63 - 1))
    expect(user.find(".outdated")).to_be_visible()
    user.run()
    expected = tensorserve.shuffle_dim(np.arange(20), 0, seed=2**63 - 1)
    assert json.loads(user.printed()[0]) == expected.tolist()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("pool", {"kernel_size": "3,1,1", "stride": "2"}),
        ("pool", {"kernel_size": "4", "axes": "2,3,4", "padding": "2", "stride": "3"}),
        ("pool", {"kernel_size": "", "stride": "", "output_size": "4,2,2"}),
        ("avg_pool3d", {"kernel_size": "4", "pad_mode": "same", "extra_depth_pad": "front"}),
        ("avg_pool3d", {"kernel_size": "3", "pad_mode": "pad", "padding": "1"}),
    ],
)
def test_slices_are_paired_by_window(user, tmp_path, model, settings):
    """Each value is its slice's number, so a window's mean tells which slices it covers."""
    item, channel, depth = np.ogrid[:2, :3, :10]
    ramp = np.tile((1000.0 * item + 100 * channel + depth)[..., None, None], (4, 4))
    user.open(model)
    user.field("count_include_pad").uncheck()
    user.run(saved(tmp_path / "ramp.npy", ramp), **settings)
    user.fill(**{"Axis 0": "1", "Axis 1": "2"})
    for index in range(int(user.field("Axis 2").get_attribute("max")) + 1):
        user.fill(**{"Axis 2": str(index)})
        words = user.find(".window").inner_text()
        first, last = re.search(r"input slices? (\d+)(?: to (\d+))?", words).groups()
        given, made = (float(text.split()[-1]) for text in user.find("output").all_inner_texts())
        assert made == pytest.approx(1200 + (int(first) + int(last or first)) / 2)
        assert int(first) <= given - 1200 <= int(last or first)


def test_an_integer_scan_is_pooled_and_its_values_can_be_read(user, tmp_path):
    scan = np.asfortranarray(np.arange(5 * 7 * 9).reshape(5, 7, 9).astype(">i2"))
    user.run(saved(tmp_path / "scan.npy", scan), mode="max")
    user.sees(".result", "output: int16, shape (2, 3, 4), from int16 (5, 7, 9)")
    assert user.find(".scale").inner_text().split() == ["0", "314"]
    user.find(".plane").first.hover(position={"x": 1, "y": 1})
    user.find(".plane").first.press("ArrowRight")
    assert user.find("output").first.inner_text() == f"[3, 0, 1] = {scan[3, 0, 1]}"


@pytest.mark.parametrize(
    ("equation", "operands", "printed"),
    [
        ("ij,j", "[[1, 2],\n [3, 4]]\n[1, 1]", "[3, 7]"),
        ("ij,j", "[[[1, 2], [3, 4]], [1, 1]]", "[3, 7]"),
        ("i,i->i", "[NaN, -Infinity, 1.]\n1 1 +2", "[NaN, -Infinity, 2.0]"),
        ("i,i", '{"dtype": "complex64", "data": [[0, 1]]}\n[2]', "[0.0, 2.0]"),
    ],
)
def test_operands_are_read_as_people_write_them(user, equation, operands, printed):
    user.open("einsum")
    user.run(equation=equation, operands=operands)
    assert user.printed() == [printed]
    user.sees(".result table", "operand 0, operand 1")


def test_snippets_fetch_their_sample_and_keep_what_is_there(user, tmp_path):
    expected = np.load(user.save("tensorserve-volume.pool.npy", tmp_path))
    for command in user.snippets():
        assert KEY not in command[-1]
        assert execute(command, tmp_path).returncode == 0
        assert np.array_equal(np.load(tmp_path / "tensorserve-volume.pool.npy"), expected)
        (tmp_path / "tensorserve-volume.pool.npy").unlink()

    given = saved(tmp_path / "-it's $x.pool.npy", np.ones((3, 3, 3)))
    user.run(given)
    result = tmp_path / "-it's $x.pool.pool.npy"
    for command in user.snippets():
        np.save(given, np.ones((3, 3, 3)))
        assert execute(command, tmp_path).returncode == 0
        assert np.load(given).shape == (3, 3, 3)
        np.save(given, np.ones(2))
        failed = execute(command, tmp_path)
        assert failed.returncode
        assert "x has shape (2,)" in failed.stderr
        assert np.load(result).shape == (1, 1, 1)
        result.unlink()
    assert not list(tmp_path.glob("*.part"))


def test_a_snippet_can_be_copied(user):
    user.find("summary").click()
    user.find("details button").first.click()
    user.sees("details", "Copied")
    user.field("x").press("Control+v")
    expect(user.field("x")).to_have_value(user.find("details pre").first.text_content())
