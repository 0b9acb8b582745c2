"""Write tests/fixtures/ with torch, safetensors, accelerate and transformers."""

import argparse
import json
import os
import shutil
import zipfile
from collections import OrderedDict
from pathlib import Path

import accelerate
import numpy
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

OUT = Path(__file__).parent.parent / "fixtures"
DTYPES = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "complex64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]
TEXTS = [
    "A model that does not fit in memory",
    "  two spaces,\ttabs\n\n\nand lines \r\n end ",
    "It's 1,234.56; they'll say I'M 2027x",
    "naïve café 日本語 Привет 🙂👍🏽 \u00a0\u2003x",
    "before<|endoftext|>after",
]


def sample():
    """tests/support/fixtures.h has the same values."""
    return OrderedDict(
        [
            ("layer.weight", torch.arange(12.0).reshape(3, 4) / 4),
            ("layer.bias", torch.arange(3.0).bfloat16()),
            ("steps", torch.tensor(7)),
            ("nothing", torch.zeros(0, 2)),
        ]
    )


def rezip(source, target, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


def to_big_endian(name, data):
    if name.endswith("/byteorder"):
        return b"big"
    width = {"0": 4, "1": 2, "2": 8}.get(name.rsplit("/data/")[-1])
    return numpy.frombuffer(data, f"u{width}").byteswap().tobytes() if width else data


def same_weights(folder):
    """Many ways to store sample()."""
    folder.mkdir()
    save_file(sample(), folder / "plain.safetensors")
    save_file(sample(), folder / "metadata.safetensors", {"note": "hello"})
    for protocol in range(1, 6):
        torch.save(sample(), folder / f"zip_{protocol}.pt", pickle_protocol=protocol)
        old = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
        torch.save(sample(), folder / f"legacy_{protocol}.pt", **old)
    rezip(folder / "zip_2.pt", folder / "deflated.pt", method=zipfile.ZIP_DEFLATED)
    rezip(folder / "zip_2.pt", folder / "big_endian.pt", to_big_endian)
    on_gpu = (b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1")
    rezip(folder / "zip_2.pt", folder / "from_gpu.pt", lambda _, data: data.replace(*on_gpu))
    parameters = {k: nn.Parameter(v, v.is_floating_point()) for k, v in sample().items()}
    torch.save(parameters, folder / "parameters.pt")

    layer = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    beside = {"optimizer": optimizer.state_dict(), "args": argparse.Namespace(rate=0.1)}
    for key in ("state_dict", "model", "model_state_dict"):
        torch.save({key: sample(), "best": numpy.float64(1), **beside}, folder / f"in_{key}.pt")

    module = nn.Module()
    module.layer = nn.Module()
    for name, value in sample().items():
        (module.layer if "." in name else module).register_buffer(name.split(".")[-1], value)
    torch.save(module, folder / "whole_module.pt")
    torch.save(module.state_dict(), folder / "with_metadata.pt")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-a-pickle",)


def special_files():
    raw = torch.arange(16, dtype=torch.uint8)
    dtypes = {name: raw.clone().view(getattr(torch, name)) for name in DTYPES}
    dtypes["bool"] = raw % 2 == 1
    save_file(dtypes, OUT / "dtypes.safetensors")
    torch.save(dtypes, OUT / "dtypes.pt")

    base = torch.arange(24.0).reshape(4, 6)
    views = {"base": base, "t": base.t(), "part": base[1:, ::2], "wide": base[0].expand(3, 6)}
    torch.save(views, OUT / "views.pt")
    torch.save(views, OUT / "views_legacy.pt", _use_new_zipfile_serialization=False)
    doubled = {name: value * 2 for name, value in sample().items()}
    torch.save({"model": doubled, "ema": sample()}, OUT / "model_and_ema.pt")
    torch.save({"adjacency": torch.eye(2).to_sparse()}, OUT / "sparse.pt")
    packed = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    torch.save({"packed": packed}, OUT / "quantised.pt")
    torch.save({**sample(), "hook": MakesAFolder()}, OUT / "runs_code.pt")
    stored = {name: value for name, value in sample().items() if value.numel()}
    accelerate.utils.offload_state_dict(str(OUT / "offload"), stored)


def model_for_test(folder):
    """accelerate's test model: whole, in shards, as TorchScript, and what it computes."""
    (folder / "sharded").mkdir(parents=True)
    layers = {
        "linear1": nn.Linear(3, 4),
        "batchnorm": nn.BatchNorm1d(4),
        "linear2": nn.Linear(4, 5),
    }
    model = nn.Sequential(OrderedDict(layers))
    model(torch.randn(8, 3))
    state = model.eval().state_dict()
    torch.save(state, folder / "pt_model.bin")
    torch.jit.script(model).save(folder / "script.pt")
    files = {name: f"checkpoint_part{i}.bin" for i, name in enumerate(layers, 1)}
    index = {key: files[key.split(".")[0]] for key in state}
    for file in files.values():
        torch.save({k: v for k, v in state.items() if index[k] == file}, folder / "sharded" / file)
    (folder / "sharded/weight_map.index.json").write_text(json.dumps(index))
    x = torch.randn(2, 3)
    save_file({"input": x, "output": model(x).detach()}, folder / "expected.safetensors")


def tiny_language_models():
    common = {"vocab_size": 48, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    llama = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, **common}
    llama |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    scaling = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    configs = {
        "tiny_gpt2": transformers.GPT2Config(
            n_embd=16, n_layer=2, n_head=2, n_positions=64, **common
        ),
        "tiny_llama": transformers.LlamaConfig(**llama),
        "tiny_llama3": transformers.LlamaConfig(
            tie_word_embeddings=True, rope_parameters=scaling, **llama
        ),
    }
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(OUT / name, max_shard_size="12KB")
        tokens = torch.randint(48, (1, 12))
        logits = model(tokens).logits.detach()
        save_file({"tokens": tokens, "logits": logits}, OUT / name / "expected.safetensors")


def hub_answers():
    """Token ids, and 32 greedy tokens in fp32, of two real models."""
    answers = {}
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = tokenizer.encode(TEXTS[0])
        for _ in range(32):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
        texts = [[text, tokenizer.encode(text)] for text in TEXTS]
        answers[name] = {"texts": texts, "greedy": tokens[-32:]}
    (OUT / "hub_answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    for old in OUT.iterdir():
        if old.is_dir() and old.name not in ("distributed", "generate", "gguf", "schemes", "traps"):
            shutil.rmtree(old)
    same_weights(OUT / "sample")
    special_files()
    model_for_test(OUT / "model_for_test")
    tiny_language_models()
    hub_answers()
