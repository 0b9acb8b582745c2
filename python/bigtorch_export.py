#!/usr/bin/env python3
"""Exports a model's graph for bigtorch::ExportedModule, without ever holding its weights.

    bigtorch_export.py HuggingFaceTB/SmolLM2-135M-Instruct smollm.pt2

For a model of your own:

    with bigtorch_export.empty_weights():
        model = MyModel()
    bigtorch_export.save(model, "model.pt2", bigtorch_export.Method(args=(example,)))
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2

Rule = dict[str, Any]


@dataclasses.dataclass
class Method:
    """One way to call a model. The first three fields are as in torch.export.export."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    dynamic_shapes: Any = None
    # It takes the model and then the arguments. Default: the model's forward.
    function: Callable[..., Any] | None = None


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Modules built within it have their parameters on the meta device, and real buffers."""
    register = torch.nn.Module.register_parameter

    def register_empty(module: torch.nn.Module, name: str, parameter: Any) -> None:
        # One that is empty already is being tied, and must stay the same object.
        if parameter is not None and not parameter.is_meta:
            parameter = torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        register(module, name, parameter)

    with mock.patch.object(torch.nn.Module, "register_parameter", register_empty):
        yield


@contextlib.contextmanager
def _stand_ins(model: torch.nn.Module) -> Iterator[None]:
    """Replaces each parameter by one element, expanded to its shape.

    Unlike meta tensors, these agree in device with the buffers and keep their ties in the archive.
    """

    def stand_in(parameter: torch.Tensor) -> torch.nn.Parameter:
        value = torch.nan if parameter.is_floating_point() else 0
        device = "cpu" if parameter.is_meta else parameter.device
        element = torch.full((), value, dtype=parameter.dtype, device=device)
        return torch.nn.Parameter(element.expand(parameter.shape), requires_grad=False)

    replacements = {id(parameter): stand_in(parameter) for parameter in model.parameters()}
    before = [(module, dict(module._parameters)) for module in model.modules()]
    for module, parameters in before:
        for name, parameter in parameters.items():
            module._parameters[name] = replacements.get(id(parameter))
    try:
        yield
    finally:
        for module, parameters in before:
            module._parameters.update(parameters)


def strip(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Drops the example and the stack traces, which are large and have this machine's paths."""
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            for key in ("stack_trace", "from_node", "torch_fn", "source_fn_stack"):
                node.meta.pop(key, None)
    return program


def _export(model: torch.nn.Module, method: Method) -> torch.export.ExportedProgram:
    root = model
    if method.function is not None:
        # A module around the model would put its own name before each parameter's.
        root = copy.copy(model)
        call = functools.partial(method.function, model)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        forward.__dict__["__signature__"] = inspect.signature(call)
        root.forward = forward
    program = torch.export.export(
        root, method.args, method.kwargs, dynamic_shapes=method.dynamic_shapes, strict=False
    )
    return strip(program)


def save(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    methods: Method | Mapping[str, Method],
    rules: Sequence[Rule] = (),
) -> None:
    """Writes the model's graph in eval mode, with its buffers but without its parameters' values.

    Several methods share one module and one load in C++. `rules` are as key_rules returns them.
    """
    named = {"model": methods} if isinstance(methods, Method) else methods
    modes = [(module, module.training) for module in model.modules()]
    try:
        with _stand_ins(model.eval()):
            programs = {name: _export(model, method) for name, method in named.items()}
            extra = {"bigtorch.json": json.dumps({"rules": list(rules)})}
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No complete tensor")  # It means a stand-in.
                package_pt2(os.fspath(path), exported_programs=programs, extra_files=extra)
    finally:
        for module, training in modes:
            module.training = training


# The rest is for the models of transformers.


def _rule(kind: str, sources: Sequence[str], targets: Sequence[str], dim: int = 0) -> Rule:
    return {"kind": kind, "from": list(sources), "to": list(targets), "dim": dim}


def _conversion_rules(converter: Any, target: str, sources: dict[str, list[str]]) -> list[Rule]:
    """The rules for one tensor that transformers builds from others, listed by their patterns."""
    steps = [type(operation).__name__ for operation in converter.operations]
    first, last = converter.operations[0], converter.operations[-1]
    groups = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
    keys = [key for group in groups for key in group]
    if steps == ["MergeModulelist"]:
        return [_rule("stack", keys, [target], first.dim)]
    if steps == ["Concatenate"]:
        return [_rule("concatenate", keys, [target], first.dim)]
    if steps == ["MergeModulelist", "Concatenate"]:
        parts = [f"{target}.part{i}" for i in range(len(groups))]
        stacks = [_rule("stack", g, [p], first.dim) for g, p in zip(groups, parts, strict=True)]
        return [*stacks, _rule("concatenate", parts, [target], last.dim)]
    if steps == ["Chunk"] and converter.target_patterns[0] in target:
        names = [target.replace(converter.target_patterns[0], p) for p in converter.target_patterns]
        return [_rule("split", keys, names, first.dim)]
    problem = f"transformers makes '{target}' by {' and '.join(steps)}, which no key rule can do"
    if target in keys:
        # The hub's tensor would load under this name, with its values in the wrong places.
        raise ValueError(problem)
    warnings.warn(f"{problem}. Load from a checkpoint that has the Python names", stacklevel=2)
    return []


def key_rules(model: Any) -> list[Rule]:
    """How transformers renames and joins the tensors of a checkpoint as it loads this model."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    state = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    rules = []
    converted: dict[str, dict[str, list[str]]] = {}
    for key in sorted(loading.revert_weight_conversion(model, state), key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters)
        if pattern is not None:
            converted.setdefault(target, {}).setdefault(pattern, []).append(key)
        elif target != key and target in state:
            rules.append(_rule("rename", [key], [target]))
    for target, sources in converted.items():
        converter = next(each for each in converters if set(sources) <= set(each.source_patterns))
        rules += _conversion_rules(converter, target, sources)
    # A checkpoint with a head has a prefix that the bare model lacks.
    prefix = model.base_model_prefix + "."
    if model.base_model is model:
        rules += [
            _rule(
                r["kind"], [prefix + k for k in r["from"]], [prefix + k for k in r["to"]], r["dim"]
            )
            for r in rules
        ]
    if any(name.endswith("LayerNorm.weight") for name in state):
        old_names = {"gamma": "weight", "beta": "bias"}
        rules[:0] = [
            _rule("rename", [f"*LayerNorm.{old}"], [f"*LayerNorm.{new}"])
            for old, new in old_names.items()
        ]
    return rules


def _dry_run(model: Any, function: Callable[[Any], Any]) -> Any:
    """Calls `function` with fake tensors, on a copy of the model, in which it may leave some."""
    with _stand_ins(model):
        twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    with FakeTensorMode(allow_non_fake_inputs=True):
        return function(twin)


def _call_with_cache(model: Any, layers: list[Any], **arguments: Any) -> Any:
    from transformers import Cache

    taken = inspect.signature(model.forward).parameters
    arguments["cache" if "cache" in taken else "past_key_values"] = Cache(layers=layers)
    if "position_ids" not in taken:
        arguments.pop("position_ids", None)
    return model.forward(use_cache=True, **arguments)


def _cache_shapes(model: Any) -> list[tuple[torch.Tensor, torch.Tensor] | None]:
    """Each layer's keys and values after two tokens, as fake tensors. Some layers have none."""
    from transformers.cache_utils import DynamicLayer

    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    attention = {"full_attention", "sliding_attention", "chunked_attention"}
    if not kinds <= attention or getattr(model, "_is_stateful", False):
        raise ValueError(
            f"{type(model).__name__} keeps more than keys and values between tokens. "
            "Export it with --no-cache"
        )
    layers = [DynamicLayer() for _ in range(config.num_hidden_layers)]
    _dry_run(model, lambda twin: _call_with_cache(twin, layers, input_ids=torch.ones(1, 2).long()))
    return [(layer.keys, layer.values) if layer.is_initialized else None for layer in layers]


def causal_method(model: Any, with_cache: bool = True) -> Method:
    """The method that bigtorch-generate runs. docs/exported.md describes its arguments."""
    from transformers.cache_utils import DynamicLayer

    class GivenLayer(DynamicLayer):  # type: ignore[misc]
        """A layer of the cache in the caller's tensors, whose last positions are for new tokens."""

        def __init__(self, places: torch.Tensor, total: int, tensors: list[torch.Tensor]) -> None:
            super().__init__()
            self.places, self.total, self.tensors = places, total, tensors
            self.is_initialized = True

        def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
            for tensor, new in zip(self.tensors, (keys, values), strict=True):
                tensor.index_copy_(2, self.places, new.to(tensor.dtype))
            self.keys, self.values = self.tensors
            return self.keys, self.values

        def get_seq_length(self) -> int:
            past: int = self.total - self.places.shape[0]
            return past

        def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
            return self.total, 0

    shapes = _cache_shapes(model) if with_cache else []

    def step(
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        logit_positions: torch.Tensor,
        cache: list[torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        taken = inspect.signature(model.forward).parameters
        arguments = {"input_ids": input_ids, "attention_mask": attention_mask}
        optional = {"position_ids": position_ids, "logits_to_keep": logit_positions}
        arguments |= {name: value for name, value in optional.items() if name in taken}
        if with_cache:
            total, fresh = attention_mask.shape[1], input_ids.shape[1]
            places = torch.arange(fresh) + (total - fresh)
            rest = iter(cache)
            layers = [GivenLayer(places, total, [next(rest) for _ in s or ()]) for s in shapes]
            logits = _call_with_cache(model, layers, **arguments).logits
        else:
            logits = model.forward(use_cache=False, **arguments).logits
        return {"logits": logits if "logits_to_keep" in taken else logits[:, logit_positions]}

    # The example's sizes all differ, so that export takes none of them for another.
    batch, fresh, total = 2, 5, 11 if with_cache else 5
    cache = [
        torch.zeros((batch, tensor.shape[1], total, tensor.shape[3]), dtype=tensor.dtype)
        for pair in shapes
        for tensor in pair or ()
    ]
    ids = torch.zeros((batch, fresh), dtype=torch.long)
    mask = torch.ones((batch, total), dtype=torch.bool)
    rows = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    return Method(
        args=(ids, mask, ids.clone(), torch.arange(3), cache),
        dynamic_shapes=(
            *(rows, rows, rows, {0: Dim.DYNAMIC}),
            [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC} for _ in cache],
        ),
        function=step,
    )


def _image_sides(model: Any) -> tuple[int, ...]:
    """The height and width that the model's image processor gives, or else those of its config."""
    from transformers.utils import cached_file

    processor: dict[str, Any] = {}
    # A model that was built from a config in memory has no files.
    if model.name_or_path:
        with contextlib.suppress(OSError):
            file = cached_file(model.name_or_path, "preprocessor_config.json")
            processor = json.loads(Path(file).read_bytes()) if file else {}
    steps = {"do_center_crop": "crop_size", "do_resize": "size"}
    sizes = [processor.get(key) for step, key in steps.items() if processor.get(step) is not False]
    for size in (*sizes, getattr(model.config, "image_size", None)):
        if isinstance(size, dict):
            has_sides = "height" in size
            size = (size["height"], size["width"]) if has_sides else size.get("shortest_edge")
        if size:
            return (size, size) if isinstance(size, int) else tuple(size)
    return 224, 224


def _example_inputs(model: Any) -> dict[str, torch.Tensor]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        ids = torch.zeros((2, 7), dtype=torch.long)
        inputs = {name: ids, "attention_mask": torch.ones_like(ids)}
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        return inputs
    if name == "pixel_values":
        shape = (2, getattr(config, "num_channels", 3), *_image_sides(model))
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
    elif name == "input_values":
        shape = (2, 16000)
    else:
        raise ValueError(
            f"no example of '{name}' is known: call bigtorch_export.save with your own"
        )
    return {name: torch.zeros(shape, dtype=model.dtype)}


def _method_of(function: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> Method:
    """A method in which the batch and the lengths of sequences vary."""

    def only_tensors(model: Any, **arguments: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = function(model, **arguments)
        return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("model", *inputs)]
    only_tensors.__dict__["__signature__"] = inspect.Signature(parameters)
    fixed_length = ("pixel_values", "input_features")
    shapes = {
        name: {0: Dim.AUTO} if name in fixed_length else {0: Dim.AUTO, 1: Dim.AUTO}
        for name in inputs
    }
    return Method(kwargs=inputs, dynamic_shapes=shapes, function=only_tensors)


def methods_of(model: Any, with_cache: bool = True) -> dict[str, Method]:
    """The usual ways to call a model of transformers."""
    if model.can_generate() and not model.config.is_encoder_decoder:
        return {"model": causal_method(model, with_cache)}
    inputs = _example_inputs(model)
    if not model.config.is_encoder_decoder:
        return {"model": _method_of(lambda model, **given: model.forward(**given), inputs)}

    def encode(model: Any, **given: torch.Tensor) -> Any:
        return model.get_encoder()(**given)

    def whole(model: Any, **given: torch.Tensor) -> Any:
        return model.forward(use_cache=False, **given)

    def decode(model: Any, encoder_hidden_states: torch.Tensor, **given: torch.Tensor) -> Any:
        outputs = model.forward(encoder_outputs=(encoder_hidden_states,), use_cache=False, **given)
        return {name: value for name, value in outputs.items() if not name.startswith("encoder_")}

    shape = _dry_run(model, lambda twin: encode(twin, **inputs)).last_hidden_state.shape
    tokens = {"decoder_input_ids": torch.zeros((2, 5), dtype=torch.long)}
    states = {"encoder_hidden_states": torch.zeros(shape, dtype=model.dtype)}
    mask = {name: value for name, value in inputs.items() if name == "attention_mask"}
    return {
        "forward": _method_of(whole, inputs | tokens),
        "encode": _method_of(encode, inputs),
        "decode": _method_of(decode, tokens | states | mask),
    }


def _read_gguf(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The metadata and the tensors by name, from all the parts if the file is one of several."""
    try:
        from gguf import GGUFReader
    except ImportError as error:
        raise ValueError("a GGUF file needs the Python package gguf") from error
    parts = [file]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file.name):
        numbers = range(1, int(split[2]) + 1)
        parts = [file.with_name(f"{split[1]}-{i:05}-of-{split[2]}.gguf") for i in numbers]
    readers = [GGUFReader(part) for part in parts]
    fields = readers[0].fields
    metadata = {key: fields[key].contents() for key in fields if not key.startswith("tokenizer.")}
    return metadata, {tensor.name: tensor for reader in readers for tensor in reader.tensors}


def _gguf_config(metadata: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """What config.json would hold.

    transformers' own reader passes over RoPE scaling, biases, a sliding window and Qwen3's head
    size, and so would describe another model.
    """
    kind = metadata["general.architecture"]
    if kind == "transformers":
        return dict(json.loads(metadata["transformers.config.json"]))
    if kind not in ("llama", "qwen2", "qwen3"):
        raise ValueError(f"the GGUF architecture {kind!r} is not llama, qwen2 or qwen3")
    own = (f"{kind}.", "prism.")  # The second describes a rotation of the weights.
    left = {k.removeprefix(own[0]): v for k, v in metadata.items() if k.startswith(own)}
    width, heads = left.pop("embedding_length"), left.pop("attention.head_count")
    head_size = left.pop("attention.key_length", width // heads)
    rope = {"rope_type": "default", "rope_theta": left.pop("rope.freq_base", 10000.0)}
    factor = left.pop("rope.scaling.factor", left.pop("rope.scale_linear", 0))
    if left.get("rope.scaling.type") == "none":
        del left["rope.scaling.type"]
    elif factor:
        rope |= {"rope_type": "linear", "factor": factor}
    config = {
        "model_type": kind,
        "vocab_size": left.pop("vocab_size", int(tensors["token_embd.weight"].shape[-1])),
        "hidden_size": width,
        "intermediate_size": left.pop("feed_forward_length"),
        "num_hidden_layers": left.pop("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": left.pop("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": left.pop("context_length"),
        "rms_norm_eps": left.pop("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    if kind == "llama" and (window := left.pop("attention.sliding_window", 0)):
        config |= {"model_type": "mistral", "sliding_window": window}
    implied = {"attention.value_length": head_size, "rope.dimension_count": head_size}
    implied |= {"attention.causal": True, "rope.scaling.type": "linear"}
    implied |= {"expert_count": 0, "expert_used_count": 0}
    harmless = ("rope.scaling.original_context_length", "rope.scaling.finetuned")
    for key, value in left.items():
        if key not in harmless and implied.get(key) != value:
            raise ValueError(f"the GGUF setting {key!r} of {value!r} is not implemented")
    return config


def _empty_gguf_model(file: Path, class_name: str | None, dtype: torch.dtype) -> Any:
    import transformers

    metadata, tensors = _read_gguf(file)
    try:
        stated = _gguf_config(metadata, tensors)
    except KeyError as error:
        raise ValueError(f"{file} lacks {error}") from error
    config = transformers.AutoConfig.for_model(**stated)
    config.architectures = config.architectures or ["AutoModelForCausalLM"]
    model = _build_empty(config, stated, class_name, dtype)
    # Llama 3's scaling is stored as one divisor for each frequency.
    if divisors := tensors.get("rope_freqs.weight"):
        model.base_model.rotary_emb.inv_freq /= torch.tensor(divisors.data)
    return model


def empty_model(name: str, class_name: str | None, dtype: torch.dtype) -> Any:
    """The model that a folder, a hub model or a GGUF file describes, without weights."""
    import transformers

    if os.path.isfile(name):
        with open(name, "rb") as file:
            if file.read(4) == b"GGUF":
                return _empty_gguf_model(Path(name), class_name, dtype)
    stated = transformers.PretrainedConfig.get_config_dict(name)[0]
    return _build_empty(transformers.AutoConfig.from_pretrained(name), stated, class_name, dtype)


def _build_empty(
    config: Any, stated: dict[str, Any], class_name: str | None, dtype: torch.dtype
) -> Any:
    """`stated` is the config as its file has it."""
    import transformers

    class_name = class_name or (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, class_name):
        raise ValueError(f"transformers has no class {class_name}: choose one with --class")
    kind = getattr(transformers, class_name)
    build = kind.from_config if class_name.startswith("Auto") else kind._from_config
    with empty_weights():
        model = build(config, dtype=dtype).eval()
    # transformers ties some heads whatever the file says, such as flan-t5's, and unties them only
    # when it sees the checkpoint's values.
    head = model.get_output_embeddings()
    if stated.get("tie_word_embeddings") is False and head is not None:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    return model


def save_transformers(model: Any, path: str | os.PathLike[str], with_cache: bool = True) -> None:
    """Exports a model of transformers, with the key rules that its checkpoints need."""
    from transformers.integrations import moe, sdpa_attention

    with contextlib.suppress(ValueError):
        # In this form the graph takes the stacked experts, and reads those that have tokens.
        model.set_experts_implementation("grouped_mm")
    with (
        # PyTorch traces _grouped_mm in bf16 only, and bigtorch has transformers' substitute.
        mock.patch.object(moe, "_can_use_grouped_mm", lambda *_: False),
        # Otherwise each token would copy the cache once for each head that shares it.
        mock.patch.object(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True),
    ):
        save(model, path, methods_of(model.eval(), with_cache), key_rules(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, a hub id or a GGUF file. No weights are read")
    parser.add_argument("out", help="the .pt2 file to write")
    parser.add_argument("--class", dest="class_name", help="default: the config's architecture")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--no-cache", action="store_true", help="for a causal model: no KV cache")
    arguments = parser.parse_args()
    try:
        model = empty_model(arguments.model, arguments.class_name, getattr(torch, arguments.dtype))
        save_transformers(model, arguments.out, not arguments.no_cache)
    except (OSError, ValueError) as error:
        sys.exit(f"bigtorch_export: {error}")


if __name__ == "__main__":
    main()
