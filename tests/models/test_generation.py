"""Searches, beside plain ones on NumPy. tests/extended compares them with Transformers'."""

import json
from collections import Counter

import numpy as np
import pytest

from tensorserve import TextModel, dynamic_decode
from tensorserve.kernels.errors import InvalidValueError, LimitError, ModelError, NotFoundError
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, get_runtime
from tensorserve.models.generation.export import open_graph
from tensorserve.models.generation.network import Network
from tensorserve.models.generation.sampling import Sampler
from tensorserve.models.generation.search import SingleSearch
from tensorserve.models.generation.settings import Settings
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.repository.loading import load_versions
from tests.text_makers import END, HEADS, SIZE, next_logits, write_decoder, write_encoder_decoder

PROMPTS = ["a", "Hello", "The quick brown fox", "héllo wörld, 世界", "0123456789" * 30]


@pytest.fixture(scope="module", params=["decoder", "pair", "merged"])
def subject(request, tmp_path_factory):
    """A model, and what gives its logits after a prompt and some new tokens."""
    folder = tmp_path_factory.mktemp("text")
    if request.param == "decoder":
        write_decoder(folder)
        return TextModel.load(folder), lambda prompt, new: next_logits([*prompt.encode(), *new])
    write_encoder_decoder(folder, merged=request.param == "merged")
    return TextModel.load(folder), lambda prompt, new: next_logits([0, *new], prompt.encode())


def decoder(folder, **options):
    write_decoder(folder, **options)
    return TextModel.load(folder)


def log_probabilities(logits):
    return logits - np.logaddexp.reduce(logits)


def plain_beams(logits, prompt, steps, beams, penalty):
    going, ended = [(0.0, [])], []
    for length in range(1, steps + 1):
        candidates = [
            (score + step, [*new, token])
            for score, new in going
            for token, step in enumerate(log_probabilities(logits(prompt, new)))
        ]
        best = sorted(candidates, reverse=True)[: 2 * beams]
        done = [each for each in best[:beams] if each[1][-1] == END or length == steps]
        ended += [(score / length**penalty, new) for score, new in done]
        ended = sorted(ended, reverse=True)[:beams]
        going = [each for each in best if each[1][-1] != END][:beams]
        if len(ended) == beams and going[0][0] / length**penalty <= ended[-1][0]:
            break
    return ended[0][1]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_greedy_search_takes_the_likeliest_tokens(subject, prompt):
    model, logits = subject
    new = []
    while len(new) < 20 and END not in new:
        new.append(int(logits(prompt, new).argmax()))
    text, ids, reason, seed = model.generate(prompt)
    assert (ids.tolist(), reason, seed) == (new, "stop" if END in new else "length", None)
    assert text == bytes(token for token in new if token != END).decode(errors="replace")
    assert model.generate(input_ids=[list(prompt.encode())]).ids.tolist() == new


@pytest.mark.parametrize(("beams", "penalty"), [(2, 1), (3, 0), (4, 2.0)])
def test_beams_end_and_are_ranked_with_a_length_penalty(subject, beams, penalty):
    model, logits = subject
    for prompt in PROMPTS[:4]:
        made = model.generate(prompt, max_new_tokens=12, num_beams=beams, length_penalty=penalty)
        assert made.ids.tolist() == plain_beams(logits, prompt, 12, beams, penalty)


def test_a_search_is_a_decoder():
    search = SingleSearch(Settings(eos_token_id=[3]), 9, [], None)
    ids, _ = dynamic_decode(search, [0], cell=lambda feed: np.eye(5)[np.add(feed.tokens, 1)])
    assert ids.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("beams", [1, 3])
def test_sampling_repeats_by_its_seed(subject, beams):
    def sample(**more):
        return subject[0].generate("Hi", do_sample=True, num_beams=beams, min_new_tokens=20, **more)

    first = sample(temperature=3)
    assert sample(temperature=3, seed=first.seed).ids.tolist() == first.ids.tolist()
    assert sample(temperature=3, seed=1).text != sample(temperature=3, seed=2).text


def test_draws_follow_the_softmax():
    sampler, shares = Sampler(0), np.array([0.5, 0.3, 0.15, 0.05])
    scores = np.float32([*np.log(shares), -np.inf])
    counts = Counter(int(sampler.perturbed(scores).argmax()) for _ in range(4000))
    np.testing.assert_allclose([counts[n] / 4000 for n in range(5)], [*shares, 0], atol=0.025)


def test_top_k_top_p_and_min_p_bound_the_tokens_drawn(tmp_path):
    def drawn(model, **more):
        options = {"do_sample": True, "max_new_tokens": 1, "temperature": 1.5} | more
        return {model.generate("Hi", seed=seed, **options).ids[0] for seed in range(80)}

    shares = np.exp(log_probabilities(next_logits(b"Hi") / 1.5))
    best, model = np.argsort(-shares), decoder(tmp_path)
    assert drawn(model, top_k=2) == set(best[:2])
    assert drawn(model, top_k=0, top_p=shares[best[:2]].sum() + 1e-4) == set(best[:3])
    assert drawn(model, top_p=0) == {best[0]}
    model = decoder(tmp_path, min_p=shares[best[1]] / shares[best[0]] - 1e-4)
    assert drawn(model) == set(best[:2])


def test_the_generation_config_gives_defaults_that_a_request_overrides(tmp_path):
    model = decoder(tmp_path, max_length=12, min_length=12, repetition_penalty=1e6)
    ids = model.generate("Hello").ids.tolist()
    assert len(ids) == len(set(ids) - {END, *b"Hello"}) == 7
    assert len(model.generate("Hello", max_new_tokens=9, min_new_tokens=9).ids) == 9
    with pytest.raises(InvalidValueError, match=r"13 tokens.* 12; set max_new_tokens"):
        model.generate("x" * 13)


def test_the_generation_config_bans_and_forces_tokens(tmp_path):
    def ids(prompt="Hello", **config):
        return decoder(tmp_path, min_new_tokens=20, **config).generate(prompt).ids.tolist()

    usual = ids()
    assert usual[1] not in ids(suppress_tokens=[usual[1]])
    assert ids(begin_suppress_tokens=[usual[0]])[0] != usual[0]
    banned = ids(bad_words_ids=[usual[:2]])
    assert banned[0] == usual[0] and banned[1] != usual[1]
    assert ids("a", forced_bos_token_id=7, forced_eos_token_id=9)[::19] == [7, 9]
    assert len(set(ids(no_repeat_ngram_size=1))) == 20 > len(set(usual))
    source = bytes(range(128)).decode()
    assert min(ids(source, encoder_no_repeat_ngram_size=1, renormalize_logits=True)) >= 128


@pytest.mark.parametrize("beams", [1, 2])
def test_a_stop_string_ends_the_text_before_it(tmp_path, beams):
    model = decoder(tmp_path, suppress_tokens=list(range(128, 257)), no_repeat_ngram_size=1)
    whole = model.generate("Hi", num_beams=beams)
    stop = whole.text[4:7]
    made = model.generate("Hi", num_beams=beams, length_penalty=0, stop=["\n\n\n", stop])
    assert (made.text, made.finish_reason) == (whole.text[:4], "stop")
    assert made.ids.tolist() == whole.ids[:7].tolist()


def test_generation_ends_at_the_context_and_a_longer_prompt_is_refused(tmp_path):
    model = decoder(tmp_path, context=30, min_length=99)
    made = model.generate("x" * 25, max_new_tokens=10**9)
    assert (len(made.ids), made.finish_reason) == (5, "length")
    with pytest.raises(InvalidValueError, match="31 tokens, but the model's context is 30"):
        model.generate("x" * 31)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({}, "either prompt or input_ids"),
        ({"prompt": "a", "input_ids": [1]}, "either prompt or input_ids"),
        ({"prompt": [1, 2]}, "one string"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"input_ids": [257]}, "257 is outside the model's vocabulary of 257"),
        ({"input_ids": [-1]}, "-1 is outside"),
        ({"input_ids": [1.5]}, "integers"),
        ({"input_ids": [[1], [2]]}, "one sequence"),
        ({"prompt": "a", "max_tokens": 3}, "unknown parameter 'max_tokens'"),
        ({"prompt": "a", "do_sample": True, "temperature": 0}, "set do_sample to false"),
        ({"prompt": "a", "stop": ""}, "stop"),
    ],
)
def test_a_bad_request_names_its_fault(subject, request_, cause):
    with pytest.raises(InvalidValueError, match=cause):
        subject[0].generate(**request_)


def test_an_empty_prompt_starts_from_the_first_token(tmp_path):
    model = decoder(tmp_path)
    assert model.generate("").ids.tolist() == model.generate(input_ids=[END]).ids.tolist()


def test_a_cache_beyond_the_limit_is_refused_before_it_is_made(tmp_path):
    write_decoder(tmp_path)
    model = TextModel(tmp_path / "1", Runtime(RuntimeConfig(max_intermediate_bytes=500_000)))
    model.generate("a")
    with pytest.raises(LimitError, match=r"2000 new ones.*MAX_INTERMEDIATE_BYTES"):
        model.generate("a", max_new_tokens=2000)


def test_a_bare_graph_generates_ids(tmp_path):
    expected = decoder(tmp_path).generate("Hello", max_new_tokens=1).ids
    for file in tmp_path.glob("1/*.json"):
        file.unlink()
    model = TextModel.load(tmp_path / "1")
    assert model.generate(input_ids=list(b"Hello")).ids[0] == expected[0]
    with pytest.raises(InvalidValueError, match=r"no tokenizer\.json"):
        model.generate("Hello")


def test_a_graph_whose_last_product_is_hidden_gives_the_same_tokens(tmp_path):
    changes = [("logits = Add(product, bias)", "logits = Sum(product, bias)")]
    hidden, plain = decoder(tmp_path / "a", changes=changes), decoder(tmp_path / "b")
    assert hidden.generate("Hello").text == plain.generate("Hello").text


@pytest.mark.parametrize(
    ("factor", "moves"),
    [
        ("Constant<value = float {2}>()", True),
        (f"Constant<value = float[{SIZE}, 1] {{{', '.join(map(str, range(SIZE)))}}}>()", False),
    ],
)
def test_only_a_single_scale_moves_from_the_keys_to_the_queries(tmp_path, factor, moves):
    scaled = f"scale = {factor} root = Sqrt(scale) keys = Mul(seen_k, root) seen_raw = "
    write_decoder(
        tmp_path, changes=[("seen_raw = MatMul(query, seen_k)", f"{scaled}MatMul(query, keys)")]
    )
    path = tmp_path / "1" / "model.onnx"
    adapted, plain = open_graph(path, get_runtime()), OnnxSession(path, get_runtime())
    assert any("keys" in node.output for node in adapted.outline.graph.node) != moves
    got, expected = (
        Network(None, each, each, get_runtime()).begin([1, 2, 3])[0] for each in (adapted, plain)
    )
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_decoder_is_still_a_plain_model(tmp_path):
    write_decoder(tmp_path)
    model = load_versions("text", tmp_path, get_runtime()).served["1"]
    assert (model.platform, list(model.operations)) == ("onnxruntime_onnx", ["infer", "generate"])
    nothing = np.zeros((1, HEADS, 0, SIZE), np.float32)
    tensors = {
        "input_ids": np.array([[5, 6]]),
        "attention_mask": np.array([[1, 1]]),
        "position_ids": np.array([[0, 1]]),
        "past_key_values.0.key": nothing,
        "past_key_values.0.value": nothing,
    }
    assert list(model.default_operation.named_inputs) == list(tensors)
    logits = model.default_operation.call(tensors, {})["logits"]
    np.testing.assert_allclose(logits, [[next_logits([5]), next_logits([5, 6])]], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"changes": [("g (", "g (float[B] mood, ")]}, "the input 'mood' is not understood"),
        ({"changes": [("present.0.value", "gift")]}, r"lacks the output 'present\.0\.value'"),
        ({"changes": [(f"{HEADS}, P", "H, P")]}, r"'past_key_values\.0\.key' of shape"),
        ({"changes": [("logits = Add(product, bias)", "logits = Log(product)")]}, "NaN"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"num_beams": 0}, r"generation_config\.json: num_beams"),
    ],
)
def test_an_export_that_cannot_be_driven_is_refused_but_keeps_infer(tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        decoder(tmp_path, **options)
    model = load_versions("text", tmp_path, get_runtime()).served["1"]
    with pytest.raises(NotFoundError, match=f"{cause}.*it can: infer"):
        model.operation("generate")


def test_an_encoder_decoder_that_cannot_be_driven_is_refused(tmp_path):
    write_encoder_decoder(tmp_path)
    (tmp_path / "1" / "generation_config.json").write_text(json.dumps({}))
    with pytest.raises(ModelError, match="decoder_start_token_id"):
        load_versions("text", tmp_path, get_runtime())
    (tmp_path / "1" / "decoder_with_past_model.onnx").unlink()
    with pytest.raises(ModelError, match="-with-past"):
        load_versions("text", tmp_path, get_runtime())
