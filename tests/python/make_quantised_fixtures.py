"""Writes tests/fixtures/schemes: tiny checkpoints in each quantisation scheme, with their values.

Each folder has model.safetensors, a config.json if the scheme has one, and values/model.safetensors
as the scheme's reference decodes it. Beside torch and transformers, this needs compressed-tensors,
bitsandbytes, auto-gptq and autoawq, all of which may be installed with --no-deps.
"""

import importlib.util
import json
import shutil
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

OUT = Path(__file__).resolve().parents[1] / "fixtures/schemes"


def write(name, tensors, values, config=None):
    folder = OUT / name
    (folder / "values").mkdir(parents=True)
    save_file({f"x.{k}": v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    key = "x.down_proj" if name == "mxfp4" else "x.weight"
    save_file({key: values.detach().contiguous()}, folder / "values/model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}) + "\n")


def module_of(package, name):
    """Imports one module without its packages' __init__, which need far more to be installed."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    path = package
    for part in name.split("."):
        sys.modules[path] = types.ModuleType(path)
        sys.modules[path].__path__ = [str(folder)]
        folder, path = folder / part, f"{path}.{part}"
    return importlib.import_module(path)


def block_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    config = {"quant_method": "fp8", "weight_block_size": [8, 16]}
    cases = {
        "fp8_tensor": ((12, 32), torch.tensor(0.013), None),
        "fp8_rows": ((12, 32), torch.rand(12, 1).bfloat16(), None),
        "fp8_experts": ((3, 16, 32), torch.rand(3, 2, 2), config),
        "fp8_exponents": (
            (16, 32),
            (2.0 ** torch.randint(-9, 0, (2, 2))).to(torch.float8_e8m0fnu),
            config,
        ),
    }
    for name, (shape, scales, described) in cases.items():
        codes = (torch.randn(shape) * 90).to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        write(name, {"weight": codes, "weight_scale_inv": scales}, values, described)
        if name == "fp8_tensor":
            # torch._scaled_mm wants its weight by columns, and torch.save keeps that order.
            state = {"x.weight": codes.t().contiguous().t(), "x.weight_scale": scales}
            torch.save({"state_dict": state, "epoch": 1}, OUT / "fp8_tensor.pt")


def compressed():
    from compressed_tensors.compressors.base import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def case(name, layout, shape, grid, dtype=torch.float32, **arguments):
        args = QuantizationArgs(**arguments)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        step = 2.0 ** (2 - args.num_bits)
        state = {
            "weight": torch.randn(shape).to(dtype),
            "weight_scale": ((torch.rand(grid) + 1) * step).to(dtype),
        }
        if not args.symmetric:
            state["weight_zero_point"] = torch.randint(-4, 4, grid, dtype=torch.int8)
        compressor = BaseCompressor.get_value_from_registry(layout)
        stored = compressor.compress(state, scheme)
        groups = {"group_0": scheme.model_dump(mode="json", exclude_none=True)}
        config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
        write(name, stored, compressor.decompress(stored, scheme)["weight"], config)

    packed, grouped = "pack-quantized", {"strategy": "group", "group_size": 32}
    case(
        "ct_fp8_blocks",
        "float-quantized",
        (12, 40),
        (2, 3),
        type="float",
        strategy="block",
        block_structure=[8, 16],
    )
    case("ct_int8", "int-quantized", (12, 64), (12, 1), strategy="channel", symmetric=False)
    case("ct_int4", packed, (12, 64), (12, 2), torch.bfloat16, num_bits=4, **grouped)
    case(
        "ct_int4_zeros",
        packed,
        (36, 64),
        (36, 2),
        torch.float16,
        num_bits=4,
        symmetric=False,
        **grouped,
    )
    case(
        "ct_int3_zeros", packed, (36, 21), (36, 1), num_bits=3, symmetric=False, strategy="channel"
    )
    case("ct_int8_packed", packed, (12, 32), (12, 1), num_bits=8, strategy="channel")


def gptq():
    layer_class = module_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
    rows, length, size = 32, 64, 16
    for name, bits in {
        "gptq": 4,
        "gptq_order": 4,
        "gptq_v2": 4,
        "gptq_2": 2,
        "gptq_3": 3,
        "gptq_8": 8,
    }.items():
        ordered = name in ("gptq_order", "gptq_3")
        groups = (torch.randperm(length) if ordered else torch.arange(length)).int() // size
        scales = (torch.rand(rows, length // size) + 0.5).half().float()
        zeros = torch.randint(1, 2**bits, scales.shape).float()
        linear = torch.nn.Linear(length, rows, bias=False)
        linear.weight.data = (
            torch.randint(0, 2**bits, (rows, length)) - zeros[:, groups]
        ) * scales[:, groups]
        layer = layer_class(bits, size, length, rows, False)
        layer.pack(linear, scales, zeros.clone(), groups)
        values = layer(torch.eye(length)).t()
        assert values.equal(linear.weight.data)
        config = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": ordered}
        if name == "gptq_v2":
            # The second version differs only in that it stores each zero as it is.
            layer.qzeros += 0x11111111
            config["checkpoint_format"] = name
        write(name, layer.state_dict() | {"scales": layer.scales.half()}, values.half(), config)


def awq():
    dequantize = module_of("awq", "utils.packing_utils").dequantize_gemm
    codes, zeros = (torch.randint(-(2**31), 2**31, (rows, 5)).int() for rows in (64, 2))
    scales = torch.rand(2, 40).half()
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "version": "GEMM",
        "zero_point": True,
    }
    values = dequantize(codes, zeros, scales, 4, 32).t()
    write("awq", {"qweight": codes, "qzeros": zeros, "scales": scales}, values, config)


def bitsandbytes():
    import bitsandbytes.functional as bnb

    # In the second, blocks run across the ends of rows, and the scales are in two blocks.
    for name, shape, block in [
        ("nf4", (12, 128), 64),
        ("nf4_nested", (172, 48), 32),
        ("fp4", (8, 64), 64),
    ]:
        codes, state = bnb.quantize_4bit(
            torch.randn(shape),
            blocksize=block,
            quant_type=name[:3],
            compress_statistics=name == "nf4_nested",
        )
        tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        # For one code of FP4 the kernel gives -0, where the map in the file has 0.
        write(f"bnb_{name}", {"weight": codes, **tensors}, bnb.dequantize_4bit(codes, state) + 0)
    codes, scales, _ = bnb.int8_vectorwise_quant(torch.randn(12, 64).half())
    tensors = {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)}
    write("bnb_int8", tensors, bnb.int8_vectorwise_dequant(codes, scales))


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 10, 2), dtype=torch.uint8)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    write("mxfp4", tensors, convert_moe_packed_tensors(blocks, scales), {"quant_method": "mxfp4"})


def main():
    shutil.rmtree(OUT, ignore_errors=True)
    for make in (block_fp8, compressed, gptq, awq, bitsandbytes, mxfp4):
        torch.manual_seed(0)
        make()


if __name__ == "__main__":
    main()
