"""Write tests/fixtures/gguf/ with the gguf package, and read it back with it and transformers."""

import shutil
from pathlib import Path

import gguf
import numpy
import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

OUT = Path(__file__).parent.parent / "fixtures" / "gguf"
Type = gguf.GGMLQuantizationType
BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
random = numpy.random.default_rng(0)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, count):
    """Any bytes that decode to finite values, so that every bit of a layout matters."""
    blocks = []
    while len(blocks) < count:
        block = random.integers(0, 256, gguf.GGML_QUANT_SIZES[kind][1], dtype=numpy.uint8)
        with numpy.errstate(all="ignore"):
            if numpy.abs(gguf.dequantize(block, kind)).max() < 1e4:
                blocks.append(block)
    return numpy.stack(blocks)


def every_type():
    writer = gguf.GGUFWriter(OUT / "types.gguf", "sample")
    writer.add_custom_alignment(64)
    for width in (8, 16, 32, 64):
        getattr(writer, f"add_uint{width}")(f"u{width}", 2 ** (width - 1) - 1 + (width < 64))
        getattr(writer, f"add_int{width}")(f"i{width}", -(2 ** (width - 1)))
    writer.add_float32("f32", 0.25)
    writer.add_float64("f64", 0.1)
    writer.add_bool("flag", True)
    writer.add_string("text", "naïve")
    writer.add_array("integers", [1, -2, 3])
    writer.add_array("floats", [0.5, -1.5])
    writer.add_array("texts", ["a", "", "Ġb"])
    expected = {}
    for name in BLOCK_TYPES.split():
        kind = Type[name]
        shape = (3, 1) if gguf.GGML_QUANT_SIZES[kind][0] == 256 else (2, 3, 3)
        data = random_blocks(kind, numpy.prod(shape)).reshape(*shape[:-1], -1)
        writer.add_tensor(name, data, raw_dtype=kind)
        expected[name] = torch.from_numpy(gguf.dequantize(data, kind))
    values = random.normal(size=(2, 3)).astype(numpy.float32) * 50
    for dtype in ("float16", "float32", "float64", "int8", "int16", "int32", "int64"):
        writer.add_tensor(dtype, values.astype(dtype))
        expected[dtype] = torch.from_numpy(values.astype(dtype))
    writer.add_tensor("bfloat16", gguf.quantize(values, Type.BF16), raw_dtype=Type.BF16)
    expected["bfloat16"] = torch.from_numpy(values).bfloat16()
    finish(writer)
    save_file(expected, OUT / "types.safetensors")


def quantised():
    original = (random.normal(size=(4, 96)) * [[1], [1e-6], [300], [0]]).astype(numpy.float32)
    original[3, :4] = [127, 0.5, -2.5, 0.49999997]
    values = gguf.dequantize(gguf.quantize(original, Type.Q8_0), Type.Q8_0)
    tensors = {"original": torch.from_numpy(original), "q8_0": torch.from_numpy(values)}
    save_file(tensors, OUT / "quantised.safetensors")


def language_model(name, model, **writer_options):
    """Random values under llama.cpp's names. The k projection is not quantised."""
    config = model.config
    architecture = config.model_type
    writer = gguf.GGUFWriter(OUT / f"{name}.gguf", architecture, **writer_options)
    writer.add_name(architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_vocab_size(config.vocab_size)
    number = {text: number for number, text in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    own_random = numpy.random.default_rng(1)
    for key, tensor in model.named_parameters():
        values = own_random.normal(size=tensor.shape).astype(numpy.float32)
        kind = Type.F32 if tensor.dim() == 1 else Type.F16 if "k_proj" in key else Type.Q8_0
        stored = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(stored, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)


def language_models():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    for name, options in (("llama", {}), ("qwen2", {}), ("qwen3", {"tie_word_embeddings": True})):
        config = transformers.AutoConfig.for_model(name, **sizes, **options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        language_model(name, model)
        loaded = load_gguf_checkpoint(OUT / f"{name}.gguf", True, model)["tensors"]
        save_file({k: v.contiguous() for k, v in loaded.items()}, OUT / f"{name}.safetensors")
        if name == "llama":
            language_model("split", model, split_max_tensors=7, small_first_shard=True)


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    every_type()
    quantised()
    language_models()
