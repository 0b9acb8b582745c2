"""Greedy generation through transformers or accelerate, with bigtorch-generate's flags and JSON.

Import time is left out. Mapped weights load on first use, so compare ready_s, not load_s.
"""

import argparse
import tempfile
from typing import Any

import accelerate
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stopwatch import Stopwatch


def load(args: argparse.Namespace, config: Any, scratch: str) -> Any:
    dtype = getattr(torch, args.dtype) if args.dtype else config.dtype
    items = [item.split("=") for item in args.max_memory.split(",") if item]
    budgets = {int(device) if device.isdigit() else device: int(size) for device, size in items}
    options = {"device_map": "auto", "max_memory": budgets or None, "offload_folder": scratch}
    if args.peer == "transformers":
        return AutoModelForCausalLM.from_pretrained(args.folder, dtype=dtype, **options)
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    whole = list(model._no_split_modules)
    return accelerate.load_checkpoint_and_dispatch(
        model, args.folder, no_split_module_classes=whole, dtype=dtype, **options
    ).eval()


def generate_plainly(model: Any, batch: list[list[int]], count: int, watch: Stopwatch) -> list[int]:
    """The prompts have one length. Returns the new tokens of the first."""
    inputs = torch.tensor(batch, device="cuda" if torch.cuda.is_available() else "cpu")
    cache, tokens = None, []
    for made in range(count):
        output = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, inputs = output.past_key_values, output.logits.argmax(-1)
        tokens.append(int(inputs[0]))
        watch.mark(len(batch) if made else 0)
    return tokens


class Marker:
    """A streamer for `generate`, which gives it the prompt and then the tokens of each pass."""

    def __init__(self, watch: Stopwatch) -> None:
        self.watch = watch
        self.calls = 0

    def put(self, tokens: torch.Tensor) -> None:
        self.calls += 1
        if self.calls > 1:
            self.watch.mark(tokens.numel() if self.calls > 2 else 0)

    def end(self) -> None:
        self.calls = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["accelerate", "transformers"])
    parser.add_argument("folder")
    parser.add_argument("--max-memory", default="", help="in bytes, as in 0=300,cpu=500")
    parser.add_argument("--dtype")
    parser.add_argument("--token-ids", action="append", default=[], help="these run as a batch")
    parser.add_argument("--prompt", action="append", default=[], help="these run one by one")
    parser.add_argument("--draft", help="for --prompt; it is loaded outside the budget")
    parser.add_argument("--max-new-tokens", type=int, required=True)
    args = parser.parse_args()
    config = AutoConfig.from_pretrained(args.folder)
    with torch.device("meta"):  # Pays for the lazy imports before the clock starts.
        AutoModelForCausalLM.from_config(config)

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        watch = Stopwatch()
        model = load(args, config, scratch)
        draft = AutoModelForCausalLM.from_pretrained(args.draft) if args.draft else None
        watch.mark()
        tokens, count = [], args.max_new_tokens
        if batch := [[int(token) for token in ids.split(",")] for ids in args.token_ids]:
            tokens = generate_plainly(model, batch, count, watch)
        for prompt in args.prompt:
            inputs = AutoTokenizer.from_pretrained(args.folder)(prompt, return_tensors="pt")
            options = {"assistant_model": draft, "streamer": Marker(watch), "do_sample": False}
            output = model.generate(**inputs, max_new_tokens=count, **options)
            tokens += output[0, inputs.input_ids.size(1) :].tolist()
        watch.report(token_ids=tokens)


if __name__ == "__main__":
    main()
