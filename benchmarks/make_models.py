"""make_models.py FOLDER NAME...: write the benchmark's models, of seeded random weights."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rows import EXPORTER

HEAD = 64
SHARD_BYTES = 1_000_000_000
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers": "blk",
    "model.norm": "output_norm",
    "lm_head": "output",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}


def write_config(folder: Path, hidden: int, layers: int, vocab: int, **more: int) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // HEAD,
        "num_key_value_heads": hidden // HEAD // 4,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "vocab_size": vocab,
    }
    (folder / "config.json").write_text(json.dumps(config | more, indent=1))


def shapes(hidden: int, layers: int, vocab: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "model.embed_tokens.weight", (vocab, hidden)
    for layer in (f"model.layers.{i}" for i in range(layers)):
        for name, rows in (("q", hidden), ("k", hidden // 4), ("v", hidden // 4), ("o", hidden)):
            yield f"{layer}.self_attn.{name}_proj.weight", (rows, hidden)
        yield f"{layer}.mlp.gate_proj.weight", (4 * hidden, hidden)
        yield f"{layer}.mlp.up_proj.weight", (4 * hidden, hidden)
        yield f"{layer}.mlp.down_proj.weight", (hidden, 4 * hidden)
        yield f"{layer}.input_layernorm.weight", (hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (vocab, hidden)


def llama(
    folder: Path, hidden: int, layers: int, vocab: int = 32000, kind: str = "safetensors"
) -> None:
    """One shard is in memory at a time, so the model may be larger than RAM."""
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    total = 0
    for name, shape in shapes(hidden, layers, vocab):
        if total > SHARD_BYTES * len(shards):
            shards.append({})
        shards[-1][name] = shape
        total += 2 * torch.Size(shape).numel()

    stem = "model" if kind == "safetensors" else "pytorch_model"
    noise = (torch.randn(2 * hidden * max(4 * hidden, vocab)) * 0.02).bfloat16()
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.{kind}"
        tensors = {}
        for name, shape in shard.items():
            start = int(torch.randint(len(noise) // 2, ()))
            values = noise[start : start + torch.Size(shape).numel()].view(shape)
            tensors[name] = values + (len(shape) == 1)
        if kind == "safetensors":
            save_file(tensors, folder / file, {"format": "pt"})
        else:
            torch.save(tensors, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / f"{stem}.{kind}.index.json").write_text(json.dumps(index))
    write_config(folder, hidden, layers, vocab)


def as_gguf(source: Path, folder: Path) -> None:
    """The same shapes and dtype for llama.cpp, which is only timed."""
    import gguf

    config = json.loads((source / "config.json").read_text())
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for file in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            for ours, theirs in GGUF_NAMES.items():
                name = name.replace(ours, theirs)
            if tensor.dim() == 1:
                writer.add_tensor(name, tensor.float().numpy())
            else:
                bf16 = gguf.GGMLQuantizationType.BF16
                writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def download(name: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    snapshot_download(name, allow_patterns=files, local_dir=folder)


def with_program(name: str, folder: Path) -> None:
    download(name, folder)
    exporter = Path(__file__).parent / EXPORTER
    subprocess.run([sys.executable, exporter, folder, folder / "program.pt2"], check=True)


def never_agreeing(source: Path, folder: Path) -> None:
    """A draft that costs as much as `source`, with its rows in reverse order."""
    tensors = load_file(source / "model.safetensors")
    save_file({name: rows.flip(0) for name, rows in tensors.items()}, folder / "model.safetensors")
    shutil.copy(source / "config.json", folder)


def converted(source: Path, folder: Path) -> None:
    """With its tokenizer, by the script in the source that ./run bench keeps beside llama.cpp."""
    script = Path(shutil.which("llama-bench") or "").parent / "../source/convert_hf_to_gguf.py"
    options = ["--outtype", "bf16", "--outfile", str(folder / "model.gguf")]
    subprocess.run([sys.executable, str(script), str(source), *options], check=True)


def make(folder: Path) -> None:
    match folder.name.split("-"):
        case ["llama"]:
            llama(folder, 2048, 32)
        case ["llama", "bin"]:
            llama(folder, 2048, 32, kind="bin")
        case ["large"]:
            llama(folder, 4096, 32)
        case ["llama" | "large" | "deep" as name, "gguf"]:
            as_gguf(made(folder.with_name(name)), folder)
        case [name, kind] if kind.startswith("Q"):
            source = made(folder.with_name(f"{name}-gguf")) / "model.gguf"
            subprocess.run(["llama-quantize", source, folder / "model.gguf", kind], check=True)
        case ["llama", "huge"]:
            llama(folder, 4096, 64)
        case ["llama", "70b"]:
            sizes = {"intermediate_size": 28672, "num_attention_heads": 64}
            write_config(folder, 8192, 80, 128256, num_key_value_heads=8, **sizes)
        case ["deep"]:
            llama(folder, 256, 200, 2048)
        case ["smollm2"]:
            with_program("HuggingFaceTB/SmolLM2-135M-Instruct", folder)
        case ["granite"]:
            with_program("ibm-granite/granite-3.1-1b-a400m-instruct", folder)
        case ["vit"]:
            with_program("google/vit-base-patch16-224", folder)
            for count in (1, 16):
                images = {"pixel_values": torch.randn(count, 3, 224, 224)}
                save_file(images, folder / f"images-{count}")
        case ["chat", "wrong"]:
            never_agreeing(made(folder.with_name("chat-135M")), folder)
        case ["chat", size]:
            download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder)
        case ["chat", size, "gguf"]:
            converted(made(folder.with_name(f"chat-{size}")), folder)
        case ["tiny", count]:
            sizes_of = {"weight": (8, 8), "bias": (8,)}
            layers = range(int(count) // 2)
            tensors = {f"{i}.{k}": torch.randn(v) for i in layers for k, v in sizes_of.items()}
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def made(folder: Path) -> Path:
    if not (folder / ".ready").exists():
        torch.manual_seed(0)
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)
        (folder / ".ready").touch()
    return folder


if __name__ == "__main__":
    for model in sys.argv[2:]:
        made(Path(sys.argv[1], model))
