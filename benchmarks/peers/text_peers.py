"""distilgpt2 in Optimum, CTranslate2 and llama.cpp. Runs in Optimum's environment.

python text_peers.py convert FOLDER
python text_peers.py Optimum|CTranslate2 FOLDER THREADS < requests.json
"""

import json
import sys
import time
from pathlib import Path

MODEL = "distilbert/distilgpt2"


def convert(folder):
    import ctranslate2
    import gguf
    import transformers
    from optimum.exporters.onnx import main_export

    export = folder / "repository" / "distilgpt2" / "1"
    main_export(MODEL, export, task="text-generation-with-past", do_validation=False)
    ctranslate2.converters.TransformersConverter(MODEL).convert(folder / "ct2", force=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    config, vocabulary = model.config, json.loads((export / "vocab.json").read_text())
    writer = gguf.GGUFWriter(folder / "model.gguf", "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges((export / "merges.txt").read_text().splitlines()[1:])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for name, tensor in model.state_dict().items():
        is_conv1d = ".h." in name and tensor.ndim == 2
        array = (tensor.T if is_conv1d else tensor).contiguous().numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def optimum(folder, threads):
    import onnxruntime
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    # PyTorch's idle threads would spin on the cores that ONNX Runtime needs.
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    export = folder / "repository" / "distilgpt2" / "1"
    model = ORTModelForCausalLM.from_pretrained(export, session_options=options)

    def generate(ids, count):
        given = torch.tensor([ids])
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        made = model.generate(given, attention_mask=torch.ones_like(given), **lengths)
        return made[0, len(ids) :].tolist()

    return generate


def ctranslate(folder, threads):
    import ctranslate2

    model = ctranslate2.Generator(
        str(folder / "ct2"), compute_type="float32", intra_threads=threads
    )
    words = json.loads((folder / "ct2" / "vocabulary.json").read_text())

    def generate(ids, count):
        prompt, lengths = [words[each] for each in ids], {"max_length": count, "min_length": count}
        [made] = model.generate_batch([prompt], include_prompt_in_result=False, **lengths)
        return made.sequences_ids[0]

    return generate


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    if name == "convert":
        convert(folder)
    else:
        generate = {"Optimum": optimum, "CTranslate2": ctranslate}[name](folder, int(sys.argv[3]))
        requests = json.load(sys.stdin)
        generate(*requests[0])
        start = time.perf_counter()
        answers = [generate(*request) for request in requests]
        print(json.dumps([time.perf_counter() - start, answers]))
