"""Exports text models with Optimum, and records what Transformers generates with them.

This runs in an environment of its own, since Optimum pins old libraries:

    python export_text_models.py FOLDER NAME...
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import onnx_export_from_model

REAL = {
    "distilgpt2": "distilbert/distilgpt2",
    "t5-small": "google-t5/t5-small",
}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SMALL, "num_key_value_heads": 2, "intermediate_size": 48}
_BART = {
    "d_model": 32,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
    },
    "init_std": 0.3,
    "decoder_start_token_id": 2,
}
RANDOM = {
    "gpt2": _SMALL,
    "llama": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 16},
    "mistral": {**_GROUPED, "sliding_window": 12},
    "gpt_neox": {**_SMALL, "intermediate_size": 48},
    "gpt_bigcode": _SMALL,
    "opt": {**_SMALL, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": _SMALL,
    "bart": {**_BART, "forced_bos_token_id": 0, "no_repeat_ngram_size": 3, "min_length": 5},
    "marian": {**_BART, "decoder_vocab_size": 64, "bad_words_ids": [[1], [7, 8]]},
}
"""Architectures, with random weights."""
PROMPTS = [
    "The meaning of life is",
    "translate English to German: The house is wonderful, isn't it?",
    "summarize: Café owners in 東京 said on Monday that prices would rise , again .",
]
SETTINGS = [
    {},
    {"max_new_tokens": 16, "min_new_tokens": 14, "repetition_penalty": 1.3},
    {"max_new_tokens": 14, "num_beams": 3},
    {"max_new_tokens": 12, "num_beams": 4, "length_penalty": 0.3, "repetition_penalty": 1.2},
    {"max_new_tokens": 12, "num_beams": 2, "length_penalty": 2.0, "min_new_tokens": 4},
]


def make(name):
    if name in REAL:
        config = transformers.AutoConfig.from_pretrained(REAL[name])
    else:
        tokens = {"vocab_size": 64, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(
            name, **tokens, **RANDOM[name], max_position_embeddings=64, initializer_range=0.3
        )
    paired = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if paired else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    if name not in REAL:
        return auto.from_config(config).eval(), None
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL[name])
    return auto.from_pretrained(REAL[name], dtype=torch.float32), tokenizer


def cases(model, tokenizer):
    if tokenizer:
        prompts = [({"prompt": text}, tokenizer(text).input_ids) for text in PROMPTS]
    else:
        drawn = (torch.randint(3, 64, [length]).tolist() for length in (1, 3, 7, 12, 20))
        prompts = [({"input_ids": ids}, ids) for ids in drawn]
    for request, ids in prompts:
        for settings in SETTINGS:
            given = torch.tensor([ids])
            [whole] = model.generate(given, attention_mask=torch.ones_like(given), **settings)
            new = whole[1 if model.config.is_encoder_decoder else len(ids) :].tolist()
            text = tokenizer.decode(new, skip_special_tokens=True) if tokenizer else ""
            yield {"request": request | settings, "ids": new, "text": text}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for name in sys.argv[2:]:
        folder = Path(sys.argv[1], name)
        model, tokenizer = make(name)
        expected = list(cases(model, tokenizer))
        task = "text2text-generation" if model.config.is_encoder_decoder else "text-generation"
        onnx_export_from_model(model, folder / "1", task=f"{task}-with-past", do_validation=False)
        if tokenizer:
            tokenizer.save_pretrained(folder / "1")
        (folder / "expected.json").write_text(json.dumps(expected))
