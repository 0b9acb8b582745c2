"""Writes tests/fixtures/adapters: a small base, adapters that PEFT saved, and PEFT's results."""

import copy
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file, save_model
from torch import nn
from transformers.pytorch_utils import Conv1D

FOLDER = Path(__file__).parent.parent / "fixtures" / "adapters"

CONFIGS = {
    "patterns": LoraConfig(
        r=2,
        lora_alpha=3,
        use_rslora=True,
        target_modules=["up", "down"],
        rank_pattern={"down": 3, r"^blocks\.[01]\.up": 1},
        alpha_pattern={"1.down": 7, "d.*n": 5, "own": 100},
    ),
    "layers": LoraConfig(r=2, target_modules=["conv", "square", "up"]),
    "attention": LoraConfig(r=2, target_modules=["attn"], alpha_pattern={"attn": 3}),
    "head": LoraConfig(r=2, target_modules=["lm_head"]),
    "tied": LoraConfig(r=2, target_modules=["embed_tokens", "lm_head"]),
    "saved": LoraConfig(
        r=2, target_modules=["up"], bias="all", modules_to_save=["lm_head", "norm"]
    ),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(8, 12)
        self.down = nn.Linear(12, 8, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """The same as AdaptedNet in tests/adapter/peft_test.cpp."""

    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(10, 8)
        self.conv = nn.Conv1d(8, 8, 3, padding=2, dilation=2)
        self.attn = nn.MultiheadAttention(8, 2)
        self.square = Conv1D(8, 8)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(8)
        self.lm_head = nn.Linear(8, 10, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.conv(self.embed_tokens(tokens).transpose(1, 2)).transpose(1, 2)
        x = x + self.attn(x, x.cos(), x.sin())[0]
        return self.lm_head(self.norm(self.blocks(x + self.square(x.contiguous()))))


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    base = Net().eval()
    save_model(base, str(FOLDER / "base.safetensors"))
    tokens = torch.randint(10, (2, 5))
    expected = {"tokens": tokens}
    for name, config in CONFIGS.items():
        trained = get_peft_model(copy.deepcopy(base), config)
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) / 5
        trained.save_pretrained(str(FOLDER / name))
        (FOLDER / name / "README.md").unlink()
        model = PeftModel.from_pretrained(copy.deepcopy(base), FOLDER / name, is_trainable=True)
        output = model(tokens)
        output.sin().sum().backward()
        expected[name] = output.detach()
        gradients = {k: p.grad for k, p in model.named_parameters() if p.grad is not None}
        for key, gradient in gradients.items():
            # PEFT takes its term out of out_proj before backward, so in_proj's gradient is wrong.
            if "lora_" in key and ".attn.lora_" not in key:
                expected[f"{name}/{key.replace('.default', '')}"] = gradient.contiguous()
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
