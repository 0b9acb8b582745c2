"""Exports many architectures, runs each at a third of its size, and compares with eager Python.

    check_architectures.py BIGTORCH_PROGRAM [NAME...]

It needs transformers and diffusers, and downloads 4.5 GB. A real model is exported from its
config.json alone, and loaded from the hub's own checkpoint. Exits with 1 if any output differs by
more than 1e-4.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.export import Dim

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))
import bigtorch_export  # noqa: E402

TOLERANCE = 1e-4

REAL = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "gpt2": "openai-community/gpt2",
    "flan-t5": "google/flan-t5-small",
    "whisper": "openai/whisper-tiny",
    "bert": "google-bert/bert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
}

SIZES = {"vocab_size": 2048, "hidden_size": 256, "num_hidden_layers": 3, "pad_token_id": 0}
ATTENTION = SIZES | {"intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWS = {
    "head_dim": 64,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
TINY = {
    "qwen3": ("Qwen3ForCausalLM", ATTENTION | {"head_dim": 64}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        ATTENTION | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "gemma2": ("Gemma2ForCausalLM", ATTENTION | WINDOWS),
    "gemma3": ("Gemma3ForCausalLM", ATTENTION | WINDOWS),
    "phi3": ("Phi3ForCausalLM", ATTENTION),
}


def causal_call(model):
    """Three new tokens after six in the cache, in a batch whose second text has padding."""
    ids = torch.randint(1, 2000, (2, 9))
    mask = torch.arange(9) >= torch.tensor([[0], [2]])
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    layers = [transformers.DynamicLayer() for _ in range(model.config.num_hidden_layers)]
    past = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    bigtorch_export._call_with_cache(model, layers, **{k: v[:, :6] for k, v in past.items()})
    cache = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    inputs = {f"cache.{i}": torch.nn.functional.pad(t, (0, 0, 0, 3)) for i, t in enumerate(cache)}
    inputs |= {"input_ids": ids[:, 6:], "attention_mask": mask, "position_ids": positions[:, 6:]}
    return inputs | {"logit_positions": torch.tensor([1, 2])}, {"logits": logits[:, 7:]}


def other_call(model):
    """Inputs of another batch size and length than those of the export."""
    inputs = {}
    for name, example in bigtorch_export._example_inputs(model).items():
        if example.is_floating_point():
            inputs[name] = torch.randn(1, *example.shape[1:])
        else:
            inputs[name] = torch.randint(2000 if name == "input_ids" else 2, (3, 12))
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(2000, (len(inputs[model.main_input_name]), 4))
    outputs = model(**inputs)
    return inputs, {name: value for name, value in outputs.items() if torch.is_tensor(value)}


def transformers_case(weights, program):
    empty = bigtorch_export.empty_model(weights, None, torch.float32)
    bigtorch_export.save_transformers(empty, program)
    model = type(empty).from_pretrained(weights, dtype=torch.float32).eval()
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    return model, *(causal_call if is_causal else other_call)(model)


def diffusion_case(name, program):
    """These go through plain torch.export, and their weights come from the archive."""
    import diffusers

    if name == "dit":
        model = diffusers.DiTTransformer2DModel(4, 32, 4, num_layers=4, sample_size=16)
        extra = {"class_labels": torch.tensor([1, 7, 3])}
    else:
        model = diffusers.UNet2DConditionModel(
            block_out_channels=(32, 64),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=32,
        )
        extra = {"encoder_hidden_states": torch.randn(3, 5, 32)}
    first = "hidden_states" if name == "dit" else "sample"
    inputs = {first: torch.randn(3, 4, 16, 16), "timestep": torch.tensor([5, 50, 500])} | extra
    example = {key: value[:2].clone() for key, value in inputs.items()} | {"return_dict": False}
    shapes = {key: {0: Dim.DYNAMIC} for key in inputs} | {"return_dict": None}
    torch.export.save(
        torch.export.export(model.eval(), (), example, dynamic_shapes=shapes), program
    )
    return model, inputs, {"output.0": model(**inputs).sample}


def check(bigtorch, name, folder):
    program = weights = folder / "program.pt2"
    if name in REAL:
        weights = snapshot_download(REAL[name], allow_patterns=["*.safetensors", "*.json"])
    elif name in TINY:
        kind, weights = getattr(transformers, TINY[name][0]), folder / "weights"
        kind(kind.config_class(**TINY[name][1])).save_pretrained(weights)
    model, inputs, expected = (
        diffusion_case(name, program) if weights == program else transformers_case(weights, program)
    )
    size = sum(parameter.nbytes for parameter in model.parameters())
    del model
    files = {key: folder / f"{key}.safetensors" for key in ("inputs", "outputs")}
    save_file({key: value.contiguous() for key, value in inputs.items()}, files["inputs"])
    options = files | {"weights": weights, "max-memory": f"cpu={size // 3}"}
    words = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    result = subprocess.run([bigtorch, "run", program, *words], capture_output=True, text=True)
    if result.returncode != 0:
        print(f"{name:12} {result.stderr.strip()}", flush=True)
        return False
    outputs = load_file(files["outputs"])
    assert all(outputs[key].shape == value.shape for key, value in expected.items())
    difference = torch.stack([(outputs[k] - v).abs().max() for k, v in expected.items()]).max()
    print(f"{name:12} {size / 1e6:7.1f} MB  largest difference {difference:.1e}", flush=True)
    return bool(difference <= TOLERANCE)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed = []
    for name in sys.argv[2:] or [*REAL, *TINY, "dit", "unet"]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            passed.append(check(sys.argv[1], name, Path(folder)))
    print(f"{sum(passed)} of {len(passed)} match within {TOLERANCE}")
    sys.exit(not all(passed))
