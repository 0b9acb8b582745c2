"""Greedy generation through transformers or accelerate, with bigtorch-generate's flags and JSON.

Import time is left out. Mapped weights load on first use, so compare ready_s, not load_s.
"""

import argparse
import tempfile
from typing import Any

import accelerate
import torch
from transformers import AutoConfig, AutoModelForCausalLM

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["accelerate", "transformers"])
    parser.add_argument("folder")
    parser.add_argument("--max-memory", default="", help="in bytes, as in 0=300,cpu=500")
    parser.add_argument("--dtype")
    parser.add_argument("--token-ids", required=True)
    parser.add_argument("--max-new-tokens", type=int, required=True)
    args = parser.parse_args()
    config = AutoConfig.from_pretrained(args.folder)
    with torch.device("meta"):  # Pays for the lazy imports before the clock starts.
        AutoModelForCausalLM.from_config(config)

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        watch = Stopwatch()
        model = load(args, config, scratch)
        watch.mark()
        inputs = torch.tensor([[int(token) for token in args.token_ids.split(",")]])
        if torch.cuda.is_available():
            inputs = inputs.cuda()
        cache, tokens = None, []
        for _ in range(args.max_new_tokens):
            output = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, inputs = output.past_key_values, output.logits.argmax(-1)
            tokens.append(inputs.item())
            watch.mark()
        watch.report(token_ids=tokens)


if __name__ == "__main__":
    main()
