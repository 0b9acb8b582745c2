"""Writes tests/fixtures/exported: programs that torch.export saved, and what the eager models give.

NAME.safetensors has, for each call N, "N/in/...", "N/out/...", and in "N/after/..." the inputs and
buffers as the call leaves them. With the argument "old", run under PyTorch 2.11, it writes the
archive of that release only.
"""

import copy
import io
import json
import sys
import warnings
import zipfile
from collections import namedtuple
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2
from torch.utils import _pytree as pytree

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "tests/fixtures/exported"
sys.path.insert(0, str(ROOT / "python"))
import bigtorch_export  # noqa: E402
from bigtorch_export import strip  # noqa: E402

Pair = namedtuple("Pair", "low high")
pytree._register_namedtuple(Pair, serialized_type_name="fixtures.Pair")


@torch.library.custom_op("fixtures::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


@torch.library.custom_op("fixtures::add_into", mutates_args=["target"])
def add_into(target: torch.Tensor, x: torch.Tensor) -> None:
    target.add_(x)


scale.register_fake(lambda x, factor: torch.empty_like(x))


class Language(nn.Module):
    """Ties, a norm that casts, and buffers and constants of each kind."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 64, bias=False)
        self.mix = nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)
        self.embed = nn.Embedding(64, 32)
        self.head.weight = self.embed.weight
        self.register_buffer("kinds", torch.zeros(512, dtype=torch.long), persistent=False)
        self.table = torch.arange(64.0).view(32, 2).t()[1:] / 64

    def forward(self, ids):
        length = ids.shape[1]
        x = self.embed(ids + self.kinds[:length])
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            angles = (torch.arange(length) + 1001).float()[:, None] * self.table.float()
        x = self.norm(x + angles.sin().to(x.dtype))
        wide = self.mix(x).float()
        return self.head((wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)) / 32


class Shapes(nn.Module):
    def forward(self, x, doubled, count):
        n = x.shape[0]
        numbers = [(3 - n) // 2, (3 - n) % 4, n**2, torch.sym_max(n, 4), torch.sym_int(n / 3)]
        rows = x.nonzero()
        first = x.gt(0).sum().item()
        torch._check(first >= 0)
        return (
            doubled[1:].view(n, 2) * n**-0.5 + torch.full((n, 1), count),
            torch.stack([torch.full((), number) for number in numbers]),
            rows,
            torch.ones(first),
            x.masked_fill(x < 0, -torch.inf).half() * 2.5,
            n * count,
        )


class Guarded(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1


class Variadic(nn.Module):
    def forward(self, *xs):
        return xs[0] + 1 if xs[0].shape[0] % 3 == 0 else xs[0]


class Chain(nn.Module):
    def forward(self, x):
        for _ in range(5):
            x = torch.ops.fixtures.scale(x, 2)
        return x


class Nested(nn.Module):
    def forward(self, pair, items, absent, factor, *, extra):
        values, places = (items[0] + items[1]["b"]).sort()
        halves = extra.chunk(2)
        return {
            "pair": Pair(pair.low * factor, pair.high),
            "none": absent,
            "sorted": [values, places],
            "half": halves[1],
        }


class Mutates(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.register_buffer("a", torch.ones(4))
        self.register_buffer("b", torch.zeros(4), persistent=False)

    def forward(self, x, memory):
        self.steps += 1
        old = self.a.clone()
        self.a.copy_(self.b)
        self.b.copy_(old)
        memory.view(-1)[:4].add_(self.linear(x) * self.steps)
        torch.ops.fixtures.add_into(memory[1], torch.ops.fixtures.scale(self.a, 3))
        return memory.sum(0) + old


class Control(nn.Module):
    def __init__(self):
        super().__init__()
        self.yes, self.no = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: self.yes(x), lambda x: self.no(x).cos(), (x,))
        _, grown = torch.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, y * 1.5), (torch.tensor(0), y)
        )
        rows = map_rows(lambda row, y: row + y.sum(0), x, y)
        total, sums = scan(lambda total, row: (total + row, total * row), torch.ones(4), x)
        return grown, rows, total, sums


class Autocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            narrow = self.linear(x)
        return narrow, self.linear(x)


class Inverts(nn.Module):
    """Its decomposed graph checks for errors in an op that has effects."""

    def forward(self, x):
        return torch.linalg.inv(x)


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.norm.running_mean.normal_()
        self.turned = nn.Parameter(torch.randn(4, 6).t())
        self.rnn = nn.RNN(4, 4)

    def forward(self, image, x):
        y = self.norm(self.conv(image)).mean((2, 3))
        picked = self.turned.as_strided((4,), (2,), 1) + x.as_strided((4,), (1,), 2)
        picked = torch.ops.prims.convert_element_type(picked, torch.float64).float()
        return self.rnn(y)[0] + picked, image.view(-1)


class Experts(nn.Module):
    """The forms in which a mixture of experts is exported. `chosen` is sorted."""

    def __init__(self, form):
        super().__init__()
        self.form = form
        self.experts = nn.Parameter(torch.randn(4, 32, 64) / 8)

    def forward(self, x, chosen):
        ends = (chosen[None] <= torch.arange(4)[:, None]).sum(1).int()
        if self.form == "grouped":
            weights = self.experts.bfloat16().transpose(1, 2)
            return torch._grouped_mm(x.bfloat16(), weights, ends)
        if self.form == "fallback":
            return torch.ops.transformers.grouped_mm_fallback(x, self.experts.mT, ends)
        if self.form == "indexed":
            return torch.bmm(self.experts[chosen], x[..., None])[..., 0]
        result = x.new_zeros(x.shape[0], 32)
        for expert in range(4):
            (rows,) = torch.where(chosen == expert)
            result.index_add_(0, rows, nn.functional.linear(x[rows], self.experts[expert]))
        return result


class Offset(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("offset", torch.tensor(value), persistent=False)

    def forward(self, x):
        return x + self.offset


class Unread(nn.Module):
    """A parameter that nothing reads, an input of integers, and a list of inputs."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.spare = nn.Parameter(torch.ones(2))

    def forward(self, x, mask, terms):
        return self.linear(x) * (mask + mask) + sum(terms)


class Negate(nn.Module):
    def forward(self, x):
        return -x


def named(tree, names=None):
    """The tensors of a nested value, under the names that ExportedModule gives them."""
    result = {}
    for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
        keys = [str(getattr(k, "key", getattr(k, "name", getattr(k, "idx", "")))) for k in path]
        if leaf is not None and (names is None or keys[0] in names):
            result[".".join(keys)] = torch.as_tensor(leaf).detach().clone().contiguous()
    return result


def write(name, programs, edit=lambda record, data: data, compress=True):
    """Large graphs are compressed, to keep the fixtures small."""
    buffer = io.BytesIO()
    package_pt2(buffer, exported_programs=programs)
    repack(buffer, name, edit, compress)


def repack(source, name, edit=lambda record, data: data, compress=True):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(OUT / f"{name}.pt2", "w") as new:
        for record in old.namelist():
            data = edit(record, old.read(record))
            method = zipfile.ZIP_DEFLATED if compress and record.endswith(".json") else 0
            if data is not None and "serialization_id" not in record:
                new.writestr(zipfile.ZipInfo(record), data, method)


def case(name, model, calls, shapes=None, decomposed=False, fixed=(), compress=True, strict=False):
    """Exports with the first call. Each call is a dict of keyword arguments, in forward's order."""
    example = copy.deepcopy(calls[0])
    keywords = {key: example.pop(key) for key in list(example) if key == "extra"}
    program = torch.export.export(
        copy.deepcopy(model),
        tuple(example.values()),
        keywords,
        dynamic_shapes=shapes,
        strict=strict,
    )
    write(name, strip(program), compress=compress)
    if decomposed:
        write(f"{name}_decomposed", strip(program.run_decompositions()))
    tensors = {}
    for i, call in enumerate(calls):
        given = [key for key in call if key not in fixed]
        before = named(call, given)
        output = model(**call)
        parts = {
            "in": before,
            "out": named(output if isinstance(output, dict) else {"output": output}),
            "after": named(call, given) | named(dict(model.named_buffers())),
        }
        tensors |= {f"{i}/{part}/{k}": v for part in parts for k, v in parts[part].items()}
    save_file(tensors, OUT / f"{name}.safetensors")


def language_case(name, dtype=torch.float32):
    torch.manual_seed(0)
    model = Language().eval().bfloat16().to(dtype)
    calls = [{"ids": torch.randint(64, shape)} for shape in [(2, 5), (1, 1), (3, 16)]]
    case(name, model, calls, ({0: Dim("batch"), 1: Dim("length", max=16)},), name == "language")
    return model, calls


def write_language():
    model, calls = language_case("language")
    language_case("language_bf16", torch.bfloat16)
    method = bigtorch_export.Method((calls[0]["ids"],))
    embed = bigtorch_export.Method(method.args, function=lambda model, ids: model.embed(ids))
    with bigtorch_export.empty_weights():
        empty = Language()
    buffer = OUT / "temporary.pt2"
    bigtorch_export.save(empty, buffer, {"forward": method, "embed": embed})
    repack(buffer, "language_graph")
    buffer.unlink()
    save_file(
        {k: v for k, v in model.state_dict().items() if k != "head.weight"},
        OUT / "language_weights.safetensors",
    )
    with bigtorch_export.empty_weights():
        linear = nn.Linear(4, 3)
    torch.jit.script(linear.eval()).save(OUT / "script_without_weights.pt")
    repack(OUT / "language.pt2", "language_from_gpu", lambda _, d: d.replace(b'"cpu"', b'"cuda"'))
    with torch.device("meta"):
        tied = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
        tied[1].weight = tied[0].weight
        write("meta", strip(torch.export.export(tied, (torch.zeros(3, dtype=torch.long),))))


def write_features():
    r = torch.randn
    n = Dim("n", min=3, max=9)
    calls = [{"x": r(k).round(), "doubled": r(2 * k + 1), "count": k + 2} for k in (5, 3, 9)]
    case("shapes", Shapes(), calls, ({0: n}, {0: 2 * n + 1}, Dim.DYNAMIC), decomposed=True)
    case("guarded", Guarded(), [{"x": r(6)}, {"x": r(9)}], ({0: Dim.AUTO},), compress=False)
    case("guarded_strict", Guarded(), [{"x": r(6)}, {"x": r(9)}], ({0: Dim.AUTO},), strict=True)
    variadic = torch.export.export(Variadic(), (r(6),), dynamic_shapes={"xs": ({0: Dim.AUTO},)})
    write("guarded_variadic", strip(variadic))
    write("chain", strip(torch.export.export(Chain(), (r(2),))))
    call = {"pair": Pair(r(2), r(2)), "items": [r(5), {"b": r(5)}], "absent": None, "factor": 3}
    case("nested", Nested(), [call | {"extra": r(4)}], fixed=("factor",))
    case("mutates", Mutates(), [{"x": r(4), "memory": r(2, 4)} for _ in range(3)], decomposed=True)
    case("control", Control(), [{"x": r(3, 4).abs()}, {"x": -r(3, 4).abs()}], decomposed=True)
    case("autocast", Autocast(), [{"x": r(2, 4)}])
    call = {"image": r(3, 2, 5, 5), "x": r(3, 4)}
    case("layouts", Layouts().eval(), [call], decomposed=True)
    case("inverts", Inverts(), [{"x": r(2, 2) + 3 * torch.eye(2)}], decomposed=True)
    trains = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    case("training", trains, [{"input": r(5, 4)}, {"input": r(5, 4)}], decomposed=True)
    linears = {name: torch.export.export(nn.Linear(2, 2), (r(2),)) for name in ("one", "two")}
    write("two_models", {name: strip(program) for name, program in linears.items()})
    offsets = {str(value): torch.export.export(Offset(value), (r(2),)) for value in (3, 4)}
    write("two_offsets", {name: strip(program) for name, program in offsets.items()})


def write_unread():
    terms = [torch.randn(2) for _ in range(5)]
    mask = torch.tensor([1, 0], dtype=torch.int32)
    case("unread", Unread(), [{"x": torch.randn(2), "mask": mask, "terms": terms}])


def write_experts():
    import transformers.integrations.moe  # noqa: F401

    for form in ("grouped", "fallback", "indexed", "looped"):
        model = Experts(form).to(torch.bfloat16 if form == "grouped" else torch.float32)
        x = torch.randn(3, 64, dtype=model.experts.dtype)
        case(f"experts_{form}", model, [{"x": x, "chosen": torch.tensor([2, 2, 2])}])


def write_refusals():
    def replacing(*pairs):
        def edit(record, data):
            for old, new in pairs:
                data = data.replace(old.encode(), new.encode())
            return data

        return edit

    negate = strip(torch.export.export(Negate(), (torch.ones(3),)))
    write("unknown_op", negate, replacing(("aten.neg.", "aten.from_the_future.")))
    write("unregistered_op", negate, replacing(("aten.neg.default", "absent.op.default")))
    write("newer_schema", negate, replacing(('"major": 8', '"major": 9')))
    write("reads_file", negate, replacing(("aten.neg.", "aten.from_file.")))
    linear = strip(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)))
    write("pickled", linear, replacing(('"use_pickle": false', '"use_pickle": true')))
    write("short_record", linear, lambda name, data: data[:4] if "weight_" in name else data)
    write("deep", negate, lambda name, data: b"[" * 100_000 if "/models/" in name else data)
    with zipfile.ZipFile(OUT / "compiled.pt2", "w") as archive:
        records = {"archive_format": "pt2", "data/aotinductor/model/model.wrapper.so": ""}
        for record, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{record}"), data)


def write_causal():
    """A mixture of experts, whose checkpoint has other names and shapes than its Python model."""
    import transformers

    def export(model, name, **options):
        bigtorch_export.save_transformers(model, OUT / "temporary.pt2", **options)
        repack(OUT / "temporary.pt2", name)
        (OUT / "temporary.pt2").unlink()

    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        sliding_window=6,
        initializer_range=0.3,
    )
    model = transformers.MixtralForCausalLM(config).eval()
    model.save_pretrained(OUT / "mixtral")
    answers = []
    for prompt in ([5, 9, 3, 7, 11], [8]):
        ids = torch.tensor([prompt])
        for _ in range(8):
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
        answers.append({"prompt": prompt, "tokens": ids[0, len(prompt) :].tolist()})
    (OUT / "mixtral/answers.json").write_text(json.dumps(answers) + "\n")
    export(model, "mixtral")
    export(model, "mixtral_without_cache", with_cache=False)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "No complete tensor")
    OUT.mkdir(exist_ok=True)
    if sys.argv[1:] == ["old"]:
        assert torch.__version__.startswith("2.11")
        language_case("language_2_11")
        sys.exit()
    writers = (write_language, write_features, write_unread, write_experts, write_refusals)
    for write_some in (*writers, write_causal):
        torch.manual_seed(0)
        write_some()
