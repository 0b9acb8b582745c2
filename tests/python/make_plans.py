"""Print seeded random module trees, one JSON line each, with the map that accelerate gives them.

tests/plan/peer_test.cpp reads the lines. "map" is null where accelerate's answer is at fault, and
"fault" then says how.
"""

import collections
import functools
import json
import logging
import random
import sys
import warnings

import torch
from accelerate.utils import modeling
from torch import nn

DTYPES = ["float32", "float32", "float16", "bfloat16", "int64", "int8", "float64"]
CLASSES = {name: type(name, (nn.Module,), {}) for name in ("A", "B", "C")}


class Tree:
    """A module is [class, parameters, children, buffers]; a tensor is an index into `tensors`."""

    def __init__(self, rng):
        self.rng = rng
        self.tensors = []
        self.parameters = []
        self.names = 0
        self.tie_rate = rng.choice([0, 0.1, 0.25])
        self.root = self.module(0)

    def name(self):
        # Of one length, so that no name ends with another: accelerate matches them as text.
        self.names += 1
        return f"n{self.names:03}"

    def tensor(self, is_parameter):
        if is_parameter and self.parameters and self.rng.random() < self.tie_rate:
            return self.rng.choice(self.parameters)
        self.tensors.append([self.rng.choice(DTYPES), self.rng.randint(1, 40)])
        if is_parameter:
            self.parameters.append(len(self.tensors) - 1)
        return len(self.tensors) - 1

    def module(self, depth):
        rng = self.rng
        leaf = depth == 3 or (depth > 0 and rng.random() < 0.5)
        count = rng.randint(1, 2) if leaf else int(rng.random() < 0.2)
        parameters = [[self.name(), self.tensor(True)] for _ in range(count)]
        count = 0 if leaf else rng.randint(2, 3)
        children = [[self.name(), self.module(depth + 1)] for _ in range(count)]
        count = int(rng.random() < (0.3 if leaf else 0.1))
        buffers = [[self.name(), self.tensor(False)] for _ in range(count)]
        return [rng.choice("ABC"), parameters, children, buffers]


def build(spec, tensors):
    module = CLASSES[spec[0]]()
    for name, index in spec[1]:
        module.register_parameter(name, tensors[index])
    for name, child in spec[2]:
        module.add_module(name, build(child, tensors))
    for name, index in spec[3]:
        module.register_buffer(name, tensors[index].data)
    return module


def fault_in(model, device_map, budgets, sizes):
    used = collections.Counter()
    places = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        keys = [key for key in device_map if key == "" or f"{name}.".startswith(f"{key}.")]
        if not keys:
            return "a tensor is not placed"
        device = device_map[max(keys, key=len)]
        if places.setdefault(id(tensor), device) != device:
            return "a tie is split"
        used[device] += sizes.get(name, 0)
    return "a budget is exceeded" if any(used[d] > most for d, most in budgets.items()) else None


def make_case(seed):
    rng = random.Random(seed)
    tree = Tree(rng)
    tensors = [
        nn.Parameter(torch.empty(n, dtype=getattr(torch, d)), False) for d, n in tree.tensors
    ]
    model = build(tree.root, tensors)
    dtype = rng.choice([None, None, "float16"])
    sizes = modeling.compute_module_sizes(model, dtype and getattr(torch, dtype))
    devices = [*range(rng.randint(0, 3)), "cpu"][: rng.randint(1, 4)]
    budgets = {device: rng.randint(0, 2 * sizes[""] // len(devices)) for device in devices}
    options = {
        "no_split_module_classes": rng.choice([[], [], ["A"], ["A", "B"]]),
        "clean_result": rng.random() < 0.8,
        "fallback_allocation": rng.random() < 0.25,
    }
    infer = functools.partial(modeling.infer_auto_device_map, dtype=dtype and getattr(torch, dtype))
    try:
        device_map = infer(model, dict(budgets), **options)
        # Cleaning can hide that a buffer was left out, and so was not counted.
        unclean = infer(model, dict(budgets), **options | {"clean_result": False})
        fault = fault_in(model, unclean, budgets, sizes)
    except (IndexError, AttributeError) as error:
        fault = type(error).__name__
    case = {"seed": seed, "tensors": tree.tensors, "root": tree.root, "dtype": dtype, **options}
    case["max_memory"] = ",".join(f"{device}={most}" for device, most in budgets.items())
    return case | {"map": None if fault else device_map, "fault": fault}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # accelerate orders its groups of ties by a set of strings, which differs from run to run.
    find_unordered = modeling.find_tied_parameters
    modeling.find_tied_parameters = lambda model: sorted(find_unordered(model))
    for seed in range(int(sys.argv[1])):
        print(json.dumps(make_case(seed), separators=(",", ":")))
