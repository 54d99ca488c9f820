"""Tiny text models with the signatures of Optimum's exports, and the same networks in NumPy.

Each has one layer of attention, random weights, and a token for every byte.
"""

import json

import numpy as np
import onnx

END, VOCABULARY, WIDTH, HEADS, CONTEXT = 256, 257, 16, 2, 2048
SIZE = WIDTH // HEADS
_rng = np.random.default_rng(0)
WEIGHTS = {
    name: (_rng.standard_normal(shape) * scale).astype(np.float32)
    for name, (shape, scale) in {
        "words": ((VOCABULARY, WIDTH), 1),
        "places": ((CONTEXT, WIDTH), 0.5),
        "to_key": ((WIDTH, WIDTH), 0.2),
        "to_value": ((WIDTH, WIDTH), 0.5),
        "to_logits": ((WIDTH, VOCABULARY), 0.5),
        "bias": (VOCABULARY, 0.1),
    }.items()
}
WEIGHTS["bias"][END] = 3
_CONSTANTS = {
    "split": np.array([0, 0, HEADS, SIZE]),
    "merge": np.array([0, 0, WIDTH]),
    "middle": np.array([1, 2]),
    "zero": np.array(0),
    "one": np.array(1),
    "lowest": np.array(-1e30, np.float32),
}


def _attend(x, seen):
    def heads(rows):
        return rows.reshape(-1, HEADS, SIZE).swapaxes(0, 1)

    scores = heads(x) @ heads(seen @ WEIGHTS["to_key"]).swapaxes(1, 2)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (shares / shares.sum(axis=-1, keepdims=True) @ heads(seen @ WEIGHTS["to_value"])).ravel()


def _embed(tokens):
    return WEIGHTS["words"][tokens].astype(float) + WEIGHTS["places"][: len(tokens)]


def next_logits(tokens, source=None):
    """With no cache, batch or mask."""
    seen = _embed(list(tokens))
    hidden = seen[-1] + _attend(seen[-1], seen)
    if source is not None:
        hidden += _attend(seen[-1], _embed(list(source)))
    return hidden @ WEIGHTS["to_logits"] + WEIGHTS["bias"]


def _heads(name, x):
    return f'{name}_s = Reshape({x}, split) "{name}" = Transpose<perm = [0, 2, 1, 3]>({name}_s) '


def _projections(x, prefix):
    return " ".join(
        f"{prefix}{part}_p = MatMul({x}, to_{part}) {_heads(prefix + part, f'{prefix}{part}_p')}"
        for part in ("key", "value")
    )


def _attention(out, key, value, allowed):
    return f"""{out}_k = Transpose<perm = [0, 1, 3, 2]>({key}) {out}_raw = MatMul(query, {out}_k)
        {out}_scores = Where({allowed}, {out}_raw, lowest) {out}_shares = Softmax({out}_scores)
        {out}_mixed = MatMul({out}_shares, {value})
        {out}_rows = Transpose<perm = [0, 2, 1, 3]>({out}_mixed) {out} = Reshape({out}_rows, merge)
        """


def _cache(prefix, side, length):
    shape = f"float[B, {HEADS}, {length}, {SIZE}]"
    return f'{shape} "{prefix}.0.{side}key", {shape} "{prefix}.0.{side}value"'


def _growing(side, has_past=True):
    return " ".join(
        f'"present.0.{side}{part}" = '
        + (
            f'Concat<axis = 2>("past_key_values.0.{side}{part}", {part})'
            if has_past
            else f"Identity({part})"
        )
        for part in ("key", "value")
    )


def _save(path, text):
    header = '<ir_version: 10, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{header} {text}")
    arrays = (WEIGHTS | _CONSTANTS).items()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays)
    onnx.save(model, path)


def _byte_letters():
    """GPT-2's printable stand-in for each byte."""
    shown = {*range(33, 127), *range(161, 173), *range(174, 256)}
    hidden = [byte for byte in range(256) if byte not in shown]
    return [chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in range(256)]


def _companions(folder, context, generation):
    version = folder / "1"
    version.mkdir(parents=True, exist_ok=True)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {letter: byte for byte, letter in enumerate(_byte_letters())}
    files = {
        "config.json": {"n_positions": context, "n_head": HEADS},
        "generation_config.json": {"bos_token_id": END, "eos_token_id": END} | generation,
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": END, "content": "<end>", "special": True} | flags],
            "pre_tokenizer": level,
            "decoder": level,
            "model": {"type": "BPE", "vocab": vocabulary | {"<end>": END}, "merges": []},
        },
    }
    for name, content in files.items():
        (version / name).write_text(json.dumps(content))
    return version


def write_decoder(folder, context=CONTEXT, changes=(), **generation):
    """`changes` are pairs of old and new text in the graph."""
    text = f"""g (int64[B, S] input_ids, int64[B, T] attention_mask, int64[B, S] position_ids,
        {_cache("past_key_values", "", "P")})
        => (float[B, S, {VOCABULARY}] logits, {_cache("present", "", "T")}) {{
        word = Gather(words, input_ids) place = Gather(places, position_ids) x = Add(word, place)
        {_heads("query", "x")} {_projections("x", "")} {_growing("")}
        new = Shape<start = 1>(input_ids) all = Shape<start = 1>(attention_mask)
        old = Sub(all, new) old_count = Squeeze(old) square = Concat<axis = 0>(new, all)
        ones = Expand(one, square) lower = Trilu<upper = 0>(ones, old_count)
        real = Unsqueeze(attention_mask, middle) both = Mul(lower, real)
        allowed = Greater(both, zero)
        {_attention("seen", '"present.0.key"', '"present.0.value"', "allowed")}
        hidden = Add(x, seen) product = MatMul(hidden, to_logits) logits = Add(product, bias) }}"""
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    _save(_companions(folder, context, generation) / "model.onnx", text)


def _paired_decoder(has_past):
    """Like T5's, it has no mask of its own, and takes its position from its cache."""
    if has_past:
        start = 'at = Shape<start = 2, end = 3>("past_key_values.0.decoder.key")'
        encoded = [f'"past_key_values.0.encoder.{part}"' for part in ("key", "value")]
    else:
        start = f"""at = Identity(zero) {_projections("encoder_hidden_states", "e")}
            "present.0.encoder.key" = Identity(ekey) "present.0.encoder.value" = Identity(evalue)"""
        encoded = ["ekey", "evalue"]
    return f"""{start} word = Gather(words, input_ids) place = Gather(places, at)
        x = Add(word, place) {_heads("query", "x")} {_projections("x", "")}
        {_growing("decoder.", has_past)} yes = Greater(one, zero)
        {_attention("seen", '"present.0.decoder.key"', '"present.0.decoder.value"', "yes")}
        real = Unsqueeze(encoder_attention_mask, middle) allowed = Greater(real, zero)
        {_attention("read", *encoded, "allowed")} hidden = Sum(x, seen, read)
        product = MatMul(hidden, to_logits) logits = Add(product, bias)"""


def write_encoder_decoder(folder, merged=False, **generation):
    version = _companions(folder, CONTEXT, {"decoder_start_token_id": 0} | generation)
    _save(
        version / "encoder_model.onnx",
        f"""g (int64[B, E] input_ids, int64[B, E] attention_mask)
        => (float[B, E, {WIDTH}] last_hidden_state) {{
        counts = CumSum<exclusive = 1>(attention_mask, one) place = Gather(places, counts)
        word = Gather(words, input_ids) last_hidden_state = Add(word, place) }}""",
    )
    given = "int64[B, S] input_ids, int64[B, E] encoder_attention_mask"
    hidden = f"float[B, E, {WIDTH}] encoder_hidden_states"
    pasts = (_cache("past_key_values", *side) for side in [("decoder.", "P"), ("encoder.", "E")])
    past = ", ".join(pasts)
    grown = f"float[B, S, {VOCABULARY}] logits, {_cache('present', 'decoder.', 'T')}"
    whole = f"{grown}, {_cache('present', 'encoder.', 'F')}"
    first, later = _paired_decoder(False), _paired_decoder(True)
    if not merged:
        _save(version / "decoder_model.onnx", f"g ({given}, {hidden}) => ({whole}) {{ {first} }}")
        text = f"g ({given}, {past}) => ({grown}) {{ {later} }}"
        _save(version / "decoder_with_past_model.onnx", text)
        return
    names = [
        f'"present.0.{side}.{part}"' for side in ("decoder", "encoder") for part in ("key", "value")
    ]
    # Optimum's second branch gives empty tensors for the encoder's part of the cache.
    empty = f"Constant<value = float[0, {HEADS}, 1, {SIZE}] {{}}>()"
    later += "".join(f" {name} = {empty}" for name in names[2:])
    text = f"""g ({given}, {hidden}, {past}, bool[1] use_cache_branch) => ({whole}) {{
        logits, {", ".join(names)} = If(use_cache_branch) <
        then_branch = later () => ({whole}) {{ {later} }},
        else_branch = first () => ({whole}) {{ {first} }}> }}"""
    _save(version / "decoder_model_merged.onnx", text)
