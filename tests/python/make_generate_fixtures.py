"""make_generate_fixtures.py LLAMA_CPP_SOURCE: write tests/fixtures/generate/.

The answers are those of transformers and tokenizers. llama.cpp's converter writes the GGUF files;
`./run bench` leaves its source in .deps/llama.cpp/source.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Regex, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

OUT = Path(__file__).parent.parent / "fixtures" / "generate"
TEXTS = [
    "the cat's hat  12345, THAT'S thatCat\n\nthe end\nthe  end ",
    "cafe\u0301 caf\u00e9 at<|endoftext|>the<s> hat<new>cat",
]
# The vocabulary lacks these bytes.
UNKNOWN = "the \u65e5\u672c hat"
PROMPT = [5, 9, 5, 30]
SIZES = {"vocab_size": 80, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
SIZES |= {"bos_token_id": 1, "eos_token_id": 0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# Each model's config, and the name of its pre-tokenizer in a GGUF file.
MODELS = {
    "llama3": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3}, "llama-bpe"),
    "mistral": ("mistral", {"sliding_window": 4, "head_dim": 4}, "tekken"),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "qwen2"),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}, "gpt-2"),
    "smollm": ("llama", {"tie_word_embeddings": True, "attention_bias": True}, "smollm"),
}


def byte_level(use_regex):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)


def make_tokenizer(pre):
    """Its merges are learned on whole texts, so that any cut between words changes the tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(False)
    special = ["<|endoftext|>", "<s>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=76, special_tokens=special)
    corpus = [TEXTS[0], "caf\u00e9 \u0301<new>", "  1", "345", "t'", "tC", "\n\n", "d\n", "'S"]
    tokenizer.train_from_iterator(corpus * 2 + corpus[2:] * 3, trainer)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if pre in GGUF_PRE_TOKENIZER_SPLITS:
        split = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[pre]), "isolated")
        steps = [split, byte_level(False)]
    else:
        steps = [pre_tokenizers.Digits(True)] * (pre == "smollm") + [byte_level(True)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if pre == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    if pre in ("llama-bpe", "tekken"):
        tokenizer.model.ignore_merges = True
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer


def make_folder(folder, model_type, settings, tokenizer):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Biases and norms are random too, and every value is one that fp16 holds.
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter) * (0.6 if "proj.weight" in name else 0.15)
        parameter.data = (noise + ("norm" in name)).half().float()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tokens = torch.randint(80, (1, 12))
    logits = model(tokens).logits.detach()
    save_file({"tokens": tokens, "logits": logits}, folder / "expected.safetensors")


def convert(source, folder, pre, window):
    """The converter knows a pre-tokenizer by a hash of real vocabularies, so it is told the name.
    It also leaves out Mistral's window."""
    from conversion.base import TextModel
    from conversion.llama import LlamaModel
    from conversion.qwen import Qwen2Model, Qwen3Model

    def set_vocab(self):
        self._set_vocab_gpt2()
        if window:
            self.gguf_writer.add_sliding_window(window)

    TextModel.get_vocab_base_pre = lambda self, tokenizer: pre
    LlamaModel.set_vocab = Qwen2Model.set_vocab = Qwen3Model.set_vocab = set_vocab
    sys.argv[1:] = [str(folder), "--outfile", f"{folder}.gguf", "--outtype", "f16"]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


def merge_patch(target, patch):
    """RFC 7386, as nlohmann::json::merge_patch does it."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        merged[key] = merge_patch(merged.get(key), value)
    return {key: value for key, value in merged.items() if patch.get(key, 0) is not None}


def answer(ask, model, patches):
    """Asks about a copy of the model's folder. A patch of None removes its file."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(OUT / model, Path(scratch, "model")))
        for name, patch in patches.items():
            file = folder / name
            if patch is None:
                file.unlink()
            else:
                old = json.loads(file.read_text()) if file.exists() else {}
                file.write_text(json.dumps(merge_patch(old, patch)))
        return ask(folder)


def case(ask, model, patches, differs=True):
    """The check proves that a program which ignored the patches would fail."""
    expected = answer(ask, model, patches)
    assert (expected != answer(ask, model, {})) == differs, patches
    return {"model": model, "patches": patches, "expected": expected}


def generate(folder, prompt=PROMPT):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": 16, "attention_mask": torch.ones_like(ids)}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()


def generation_cases():
    plain = generate(OUT / "llama3")
    stop = {"eos_token_id": [plain[2], 0]}
    for patch in [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"suppress_tokens": [plain[1], 1000]},
        {"begin_suppress_tokens": [plain[0]]},
        stop,
        stop | {"min_new_tokens": 5},
        stop | {"min_length": 8},
        stop | {"min_length": 12, "min_new_tokens": 1},
    ]:
        yield case(generate, "llama3", {"generation_config.json": patch})
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 2, "num_beams": 1}
    yield case(generate, "llama3", {"generation_config.json": sampling}, differs=False)
    penalty = {"config.json": {"repetition_penalty": 1.8}}
    yield case(generate, "llama3", penalty, differs=False)
    yield case(generate, "llama3", penalty | {"generation_config.json": None})

    window = {"use_sliding_window": True, "sliding_window": 3}
    kinds = ["sliding_attention", "full_attention"]
    for model, patch in [
        ("llama3", {"original_max_position_embeddings": 4}),
        ("llama3", {"rope_parameters": {"original_max_position_embeddings": None}}),
        ("llama3", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": kinds}),
        ("qwen2", window | {"max_window_layers": 1, "layer_types": None}),
        ("qwen3", window | {"layer_types": kinds}),
    ]:
        yield case(generate, model, {"config.json": patch})
    unused = {"sliding_window": 3, "max_window_layers": 0, "layer_types": None}
    yield case(generate, "qwen2", {"config.json": unused}, differs=False)
    yield case(generate, "llama3", {"config.json": {"rope_scaling": {}}}, differs=False)


def encode(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer.encode(text) for text in [*TEXTS, UNKNOWN]]


def added(content, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content} | plain | flags


def tokenizer_file_cases():
    file = json.loads((OUT / "qwen3/tokenizer.json").read_text())
    free = len(file["model"]["vocab"])
    spelled = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}

    def split(pattern):
        step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        steps = [step | {"invert": False}, spelled | {"use_regex": False}]
        return {"pre_tokenizer": {"pretokenizers": steps}}

    # PCRE2 reads each of these otherwise. The last one matches the empty text.
    patterns = [r"d$", r"^t", r"[a-z&&[^aeiou]]", r"\d{2}+", r"\h+", r"(?m:d.t)", r"(?=h)"]
    template = json.loads((OUT / "llama3/tokenizer.json").read_text())["post_processor"]
    template["single"].reverse()
    # The second token is cut out first, since it is not normalised.
    overlapping = [added("the c", id=free, normalized=True), added("cat's", id=free + 1)]
    merges = file["model"]["merges"]
    for patch in [
        *map(split, patterns),
        {"pre_tokenizer": {"pretokenizers": [spelled | {"add_prefix_space": True}]}},
        {"normalizer": {"type": "NFC"}},
        {"post_processor": template},
        {"added_tokens": file["added_tokens"] + overlapping},
        {"model": {"unk_token": "<s>"}},
        {"model": {"unk_token": "<s>", "fuse_unk": True}},
        {"model": {"merges": merges + merges[:12]}},
        {"model": {"ignore_merges": True, "vocab": {"12345": free, "\u012012345": free + 1}}},
    ]:
        yield case(encode, "qwen3", {"tokenizer.json": patch})
    # A token in plain text must not be taken for the bytes that it has.
    literal = {"model": {"vocab": {" ": free, "\n": free + 1}, "unk_token": None}}
    yield case(encode, "qwen3", {"tokenizer.json": literal}, differs=False)


def tokenizer_config_cases():
    free = len(json.loads((OUT / "qwen3/tokenizer.json").read_text())["model"]["vocab"])
    decoder = {0: added("<|endoftext|>", special=True), 1: added("<s>", special=True)}
    for patch in [
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"added_tokens_decoder": decoder | {free: added("<new>"), free + 1: added("e ca")}},
        {"pad_token": "<new>", "eos_token": "cat"},
        {"mask_token": added("<new>") | {"__type": "AddedToken"}},
        {"additional_special_tokens": ["hat", "<new>"]},
        {"extra_special_tokens": {"image_token": "h"}},
        {"image_token": "h"},
    ]:
        yield case(encode, "qwen3", {"tokenizer_config.json": patch})
    yield case(encode, "qwen2", {"tokenizer_config.json": {"add_prefix_space": True}})
    yield case(encode, "qwen3", {"special_tokens_map.json": {"pad_token": "<new>"}})
    yield case(encode, "qwen3", {"added_tokens.json": {"<new>": free}})
    for model, patch in [
        ("qwen3", {"add_prefix_space": True}),
        ("qwen3", {"add_bos_token": True, "add_eos_token": True, "eos_token": "<s>"}),
        ("llama3", {"add_bos_token": False}),
    ]:
        yield case(encode, model, {"tokenizer_config.json": patch}, differs=False)


def main(source):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    torch.manual_seed(0)
    shutil.rmtree(OUT, ignore_errors=True)
    models = {}
    for name, (model_type, settings, pre) in MODELS.items():
        tokenizer = make_tokenizer(pre)
        make_folder(OUT / name, model_type, settings, tokenizer)
        convert(source, OUT / name, pre, settings.get("sliding_window"))
        tokens = generate(OUT / name, tokenizer.encode(TEXTS[0]).ids)
        models[name] = {"ids": encode(OUT / name), "greedy": tokens}
    assert len({str(model["ids"][0]) for model in models.values()}) == len(models)
    answers = {
        "texts": [*TEXTS, UNKNOWN],
        "prompt": PROMPT,
        "prompt_text": "the cat",
        "continuation": generate(OUT / "qwen2", make_tokenizer("qwen2").encode("the cat").ids),
        "models": models,
        "generation": list(generation_cases()),
        "tokenizers": [*tokenizer_file_cases(), *tokenizer_config_cases()],
    }
    (OUT / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
