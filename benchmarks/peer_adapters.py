"""peer_adapters.py logits|train|reload MODEL FOLDER: PEFT's side of bigtorch-bench-adapters.

`logits` writes four adapters and their logits, `train` writes a new adapter and the losses of its
training, and `reload` compares PEFT's logits for the adapter that bigtorch trained with bigtorch's.
MODEL is a model id, a folder or a GGUF file, which transformers decodes.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS = 20
STEP_TOKENS = 64
TEXT = Path(__file__).parent.parent / "LICENSE"
ALL_LAYERS = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
CONFIGS: list[dict[str, Any]] = [
    ALL_LAYERS,
    {"r": 8, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    ALL_LAYERS | {"rank_pattern": {r"1\d\.mlp\..*": 4}, "alpha_pattern": {"o_proj": 5}},
    {"r": 4, "target_modules": ["lm_head", "down_proj"]},
]


def write_logits(model: Any, tokens: torch.Tensor, folder: Path) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        results = {"base": model(tokens).logits}
        for number, config in enumerate(CONFIGS):
            adapted = get_peft_model(model, LoraConfig(**config))
            for name, parameter in adapted.named_parameters():
                if "lora_B" in name:
                    parameter.normal_(0, 0.02)
            adapted.save_pretrained(folder / str(number), save_embedding_layers=False)
            logits = results[str(number)] = adapted(tokens).logits
            print(number, "moves the logits by", (logits - results["base"]).abs().max().item())
            model = adapted.unload()
    return results


def train(model: Any, text: torch.Tensor, folder: Path) -> dict[str, torch.Tensor]:
    adapted = get_peft_model(model, LoraConfig(**ALL_LAYERS))
    adapted.save_pretrained(folder / "start", save_embedding_layers=False)
    batches = text[: STEPS * (STEP_TOKENS + 1)].view(STEPS, -1).clone()
    optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(adapted(batch[None, :-1]).logits[0], batch[1:])
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    print(losses)
    return {"batches": batches, "losses": torch.tensor(losses)}


def main(task: str, name: str, folder: Path) -> None:
    torch.manual_seed(0)
    gguf = {"gguf_file": Path(name).name} if name.endswith(".gguf") else {}
    source = str(Path(name).parent) if gguf else name
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **gguf)
    text = torch.tensor(AutoTokenizer.from_pretrained(source, **gguf).encode(TEXT.read_text()))
    tokens = text[None, 100:116].clone()
    if task == "reload":
        ours = load_file(folder / "trained_logits" / "model.safetensors")["logits"]
        theirs = PeftModel.from_pretrained(model, folder / "trained")(tokens).logits
        print("largest difference", (ours - theirs).abs().max().item())
        return
    results = (
        write_logits(model, tokens, folder) if task == "logits" else train(model, text, folder)
    )
    save_file(results | {"tokens": tokens}, folder / "peer.safetensors")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
