"""What the benchmark measures: each row's conditions, and the command of each contender."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

GB = 1_000_000_000
SIZES = {"llama": 4_155_000_000, "smollm2": 269_000_000, "deep": 391_000_000}
QUANTISED_SIZES = {"Q8_0": 2_208_000_000, "Q4_K_M": 1_255_000_000}
LARGE_BYTES = 16_100_000_000
CHAT_BYTES = 3_423_000_000
GRANITE_BUDGET = 2_670_000_000 // 2
SPARE_RAM = 800_000_000
PYTHON = ("transformers", "accelerate")
EXPORTER = "../python/bigtorch_export.py"
SENTENCE = "The history of the printing press begins in Mainz, where"
QUESTIONS = [
    "Why does bread go stale?",
    "Write a Python function that merges two sorted lists.",
    "Give me three tips for a job interview.",
    "Summarise the plot of Hamlet.",
    "Write a short poem about a lighthouse.",
    "What is the difference between TCP and UDP?",
    "Draft an email that asks my landlord to fix the heating.",
    "How do I work out 15% of 240?",
]
LONG_PROMPT = f"--token-ids {','.join(map(str, range(128)))} --max-new-tokens 1"


@dataclass(frozen=True)
class Run:
    """In `command`, MODEL and DRAFT stand for the models' folders and OUT for an empty place."""

    name: str
    model: str | None
    command: str
    # The folder of the program, if that is not the build being measured.
    programs: Path | None = None
    draft: str | None = None

    def models(self) -> dict[str, str]:
        named = {"MODEL": self.model, "DRAFT": self.draft}
        return {word: model for word, model in named.items() if model}


@dataclass(frozen=True)
class Row:
    title: str
    metric: str
    ours: list[Run]
    peers: list[Run]
    cold: bool = False
    leave: int | None = None

    def fresh_bytes(self, run: Run) -> int:
        """About the most memory that the timed part takes for the first time."""
        if self.metric in ("s_per_token", "mean_s_per_token", "prompt_s", "process_s"):
            return 0
        large = run.model in ("llama", "llama-bin")
        twice = any(f" {task} " in run.command for task in ("cast", "save", "flatten"))
        return (9 if twice else 5) * GB if large else GB


def generators(model: str, flags: str, *names: str) -> list[Run]:
    commands = {
        "bigtorch": "bigtorch-generate --json",
        "mmap": "bigtorch-generate --json --mmap",
        "on the CPU": "bigtorch-generate --json --multiply-on-cpu",
        "transformers": "peer_generate.py transformers",
        "accelerate": "peer_generate.py accelerate",
    }
    return [Run(name, model, f"{commands[name]} MODEL {flags}") for name in names]


def llama_cpp(model: str, prompt: int, tokens: int, fits: bool = True, gpu_layers: int = 0) -> Run:
    """llama-bench times each combination of the settings listed, and the fastest one counts. A
    model that does not fit runs only from the file's own pages, which repacking would copy."""
    settings = "-fa on,off -lm mmap,none" if fits else "-lm mmap --repack 0"
    if gpu_layers:
        settings = f"-ngl {gpu_layers} -fa off"
    threads = len(os.sched_getaffinity(0))
    flags = f"-p {prompt} -n {tokens} -t {threads} {settings} -r 1 -o json"
    warmup = " --no-warmup" if prompt > 8 and not gpu_layers else ""
    return Run("llama.cpp", model, f"llama-bench -m MODEL/model.gguf {flags}{warmup}")


def decoding(model: str, budget: int | None = None) -> str:
    limit = f" --max-memory cpu={budget}" if budget else ""
    return f"--token-ids 1 --max-new-tokens {16 if model == 'smollm2' else 6}{limit}"


def quantised(kind: str, flags: str) -> list[Run]:
    """Both sides run the same file, which llama-quantize made of llama."""
    return [Run("bigtorch", f"llama-{kind}", f"bigtorch-generate --json MODEL/model.gguf {flags}")]


def exported(name: str, model: str, flags: str) -> Run:
    return Run(name, model, f"bigtorch-generate --json MODEL --program MODEL/program.pt2 {flags}")


def squeezed_rows() -> Iterator[Row]:
    for budget in (GB, 2 * GB, 3 * GB):
        flags = decoding("llama", budget)
        peers = [*generators("llama", flags, *PYTHON), llama_cpp("llama-gguf", 0, 3, fits=False)]
        ours = generators("llama", flags, "bigtorch")
        title = f"llama, budget {budget // GB} GB"
        yield Row(title, "s_per_token", ours, peers, cold=True, leave=budget + SPARE_RAM)
    for kind, size in QUANTISED_SIZES.items():
        ours = quantised(kind, decoding(kind, size // 2))
        peers = [llama_cpp(f"llama-{kind}", 0, 3, fits=False)]
        title = f"{kind}, half in budget"
        yield Row(title, "s_per_token", ours, peers, cold=True, leave=(size + SPARE_RAM) // 2)
    budget = GRANITE_BUDGET
    flags = f"--prompt {shlex.quote(SENTENCE)} --max-new-tokens 48 --max-memory cpu={budget}"
    ours = [exported("bigtorch", "granite", flags)]
    peers = generators("granite", flags, "transformers")
    title = "granite, half in budget"
    yield Row(title, "mean_s_per_token", ours, peers, cold=True, leave=budget + SPARE_RAM)
    yield batch_row("llama, batch of eight, budget 2 GB", 2 * GB)
    yield draft_row()


def spare_ram_rows() -> Iterator[Row]:
    for model, part in (("llama", 4), *((model, 2) for model in SIZES)):
        flags = decoding(model, SIZES[model] // part)
        ours = generators(model, flags, "bigtorch", "mmap")
        title = f"{model}, {'half' if part == 2 else 'a quarter'} in budget"
        yield Row(title, "s_per_token", ours, generators(model, flags, *PYTHON))


def resident(model: str) -> tuple[list[Run], list[Run]]:
    ours = generators(model, decoding(model), "bigtorch", "mmap")
    if model == "smollm2":
        ours.append(exported("exported", model, decoding(model)))
    return ours, generators(model, decoding(model), "transformers")


def resident_rows() -> Iterator[Row]:
    for model in SIZES:
        ours, peers = resident(model)
        ours.append(Run("plain module", model, "bigtorch-bench plain MODEL 12"))
        native = [llama_cpp("llama-gguf", 0, 6)] if model == "llama" else []
        yield Row(model, "s_per_token", ours, peers + native)
    for kind in QUANTISED_SIZES:
        ours = quantised(kind, "--token-ids 1 --max-new-tokens 16")
        yield Row(kind, "s_per_token", ours, [llama_cpp(f"llama-{kind}", 0, 16)])
    yield batch_row("llama, batch of eight", None)


def prompt_rows() -> Iterator[Row]:
    native = llama_cpp("llama-gguf", 128, 0)
    yield Row("llama", "prompt_s", generators("llama", LONG_PROMPT, "bigtorch"), [native])
    flags = f"{LONG_PROMPT} --max-memory cpu={2 * GB}"
    fp32 = f"peer_generate.py transformers MODEL {flags} --dtype float32"
    peers = [*generators("llama", flags, "transformers"), Run("transformers fp32", "llama", fp32)]
    ours = generators("llama", flags, "bigtorch")
    yield Row("llama, budget 2 GB", "prompt_s", ours, [*peers, native])
    for kind in QUANTISED_SIZES:
        peers = [llama_cpp(f"llama-{kind}", 128, 0)]
        yield Row(kind, "prompt_s", quantised(kind, LONG_PROMPT), peers)


def start_rows() -> Iterator[Row]:
    for model in SIZES:
        ours, peers = resident(model)
        yield Row(f"{model}, warm", "ready_s", ours, peers)
        yield Row(f"{model}, cold", "ready_s", ours[:1], peers, cold=True)
    flags = decoding("llama", SIZES["llama"] // 2)
    ours = generators("llama", flags, "bigtorch", "mmap")
    peers = generators("llama", flags, "transformers")
    yield Row("llama, half in budget, warm", "ready_s", ours, peers)
    yield Row("llama, half in budget, cold", "ready_s", ours[:1], peers, cold=True)
    first = f"--token-ids 1 --max-new-tokens 1 --max-memory cpu={2 * GB}"
    pair = generators("llama-bin", first, "bigtorch", "accelerate")
    yield Row("llama in .bin shards, budget 2 GB, cold", "ready_s", pair[:1], pair[1:], cold=True)


def draft_row() -> Row:
    """The questions run one after another. A token without a draft takes the same time whatever the
    text, so those runs make few."""
    chats = (f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in QUESTIONS)
    prompts = " ".join(f"--prompt {shlex.quote(chat)}" for chat in chats) + " --max-new-tokens 32"
    budget = CHAT_BYTES // 2
    drafted = f"MODEL --draft DRAFT {prompts} --max-memory cpu={budget}"
    own = f"bigtorch-generate --json --batch-size 1 {drafted}"
    plain = f"--token-ids 1 --max-new-tokens 12 --max-memory cpu={budget}"
    ours = [
        Run("bigtorch", "chat-1.7B", own, draft="chat-135M"),
        Run("lookup", "chat-1.7B", own.replace("DRAFT", "lookup")),
        Run("wrong draft", "chat-1.7B", own, draft="chat-wrong"),
        Run("no draft", "chat-1.7B", f"bigtorch-generate --json MODEL {plain}"),
    ]
    python = f"peer_generate.py transformers {drafted}"
    native = f"peer_llama_draft.py MODEL/model.gguf --draft DRAFT/model.gguf {prompts}"
    native += " --draft-tokens 15"
    peers = [
        *generators("chat-1.7B", plain, "transformers"),
        llama_cpp("chat-1.7B-gguf", 0, 4, fits=False),
        Run("transformers draft", "chat-1.7B", python, draft="chat-135M"),
        Run("llama.cpp draft", "chat-1.7B-gguf", native, draft="chat-135M-gguf"),
    ]
    title = "SmolLM2-1.7B with a draft, half in budget"
    return Row(title, "mean_s_per_token", ours, peers, cold=True, leave=budget + SPARE_RAM)


def batch_row(title: str, budget: int | None) -> Row:
    """llama-bench has no batches, so it times one pass over eight tokens, which is no more work."""
    one = decoding("llama", budget)
    batch = " ".join([one, *(f"--token-ids {token}" for token in range(2, 9))])
    ours = generators("llama", batch, "bigtorch")
    ours.append(Run("one prompt", "llama", f"bigtorch-generate --json MODEL {one}"))
    peers = generators("llama", batch, "transformers")
    peers.append(llama_cpp("llama-gguf", 8, 0, fits=not budget))
    leave = budget + SPARE_RAM if budget else None
    return Row(title, "s_per_token", ours, peers, cold=bool(budget), leave=leave)


def task_row(title: str, model: str | None, task: str, peer: str | None, cold: bool = False) -> Row:
    peers = [Run(peer, model, f"peer_tasks.py {task}")] if peer else []
    return Row(title, "load_s", [Run("bigtorch", model, f"bigtorch-bench {task}")], peers, cold)


def checkpoint_rows() -> Iterator[Row]:
    for model in SIZES:
        row = task_row(f"Cold read, {model}", model, "read MODEL", None, cold=True)
        for reader in ("safetensors", "fastsafetensors", "runai"):
            row.peers.append(Run(reader, model, f"peer_tasks.py read MODEL {reader}"))
        if model == "llama":
            row.peers.append(Run("torch.load", "llama-bin", "peer_tasks.py read MODEL torch"))
        yield row
    yield task_row("Load as fp32, llama", "llama", "cast MODEL", "transformers")
    for count in (1000, 10_000):
        title = f"Load and dispatch {count:,} tiny tensors"
        yield task_row(title, f"tiny-{count}", f"tiny MODEL {count}", "accelerate")
    for count in (10_000, 100_000):
        yield task_row(f"Open {count:,} tensors", f"tiny-{count}", "open MODEL", None)
    yield task_row("save_model, llama", "llama", "save MODEL OUT", "transformers")
    yield task_row("Convert .bin shards, llama", "llama-bin", "convert MODEL OUT", "safetensors")


def module_rows() -> Iterator[Row]:
    yield task_row("Empty init, 1000 x Linear(10000, 10000)", None, "init_linear", "accelerate")
    yield task_row("Empty init, 70B Llama", "llama-70b", "init_llama MODEL", "accelerate")
    fills = {"bigtorch": "skip", "LibTorch": "ordinary"}
    runs = [Run(name, None, f"bigtorch-bench fill {kind}") for name, kind in fills.items()]
    yield Row("EmptyInit, Linear(10000, 10000)", "load_s", runs[:1], runs[1:])
    for count in (4000, 40_000):
        yield task_row(f"Device map, {count:,} tensors", None, f"plan {count}", "accelerate")
    yield task_row("Flatten and restore, llama", "llama", "flatten MODEL", "torch")


def command_row(title: str, model: str, command: str, peer: str = "") -> Row:
    peers = [Run(peer.split()[0], model, peer)] if peer else []
    return Row(title, "process_s", [Run("bigtorch", model, command)], peers)


def command_rows() -> Iterator[Row]:
    gguf = "MODEL/model.gguf"
    yield command_row(
        "inspect, Q8_0", "llama-Q8_0", f"bigtorch inspect {gguf}", f"gguf-dump {gguf}"
    )
    yield command_row("inspect, 100,000 tensors", "tiny-100000", "bigtorch inspect MODEL")
    plan = "bigtorch plan MODEL --max-memory cpu=200MB"
    yield command_row("plan, deep", "deep", plan)
    yield command_row(
        "plan with a program, granite", "granite", f"{plan} --program MODEL/program.pt2"
    )
    for model, kind in (("deep", "q4_k"), ("deep", "q8_0"), ("llama", "q8_0")):
        ours = f"bigtorch convert {gguf} OUT.gguf --quantize {kind}"
        peer = f"llama-quantize --pure {gguf} OUT.gguf {kind}"
        yield command_row(f"convert --quantize {kind}, {model}", f"{model}-gguf", ours, peer)
    run = "bigtorch run MODEL/program.pt2 --weights MODEL --outputs OUT --inputs MODEL/images"
    yield command_row("run, ViT, one image", "vit", f"{run}-1")
    yield command_row(
        "run, ViT, 16 images, budget 100 MB", "vit", f"{run}-16 --max-memory cpu=100MB"
    )
    for model in ("smollm2", "llama-70b"):
        yield command_row(f"bigtorch_export.py, {model}", model, f"{EXPORTER} MODEL OUT.pt2")


def cpu_groups() -> dict[str, Iterator[Row]]:
    return {
        "A token with RAM squeezed": squeezed_rows(),
        "A token with RAM to spare": spare_ram_rows(),
        "A token where all is resident": resident_rows(),
        "A prompt of 128 tokens": prompt_rows(),
        "A start, up to the first token": start_rows(),
        "Checkpoints, from C++": checkpoint_rows(),
        "Modules, from C++": module_rows(),
        "Commands, with the start of their process": command_rows(),
    }


def llama_cpp_on_gpu(model: str, share: float, prompt: int = 0) -> Run:
    """With that share of its 33 layers on the GPU. The CPU computes the rest."""
    layers = min(int(33 * share), 33)
    return llama_cpp(model, prompt, 0 if prompt else 32, gpu_layers=layers)


def gpu_rows() -> Iterator[Row]:
    def flags(budget: int, work: str = "--token-ids 1 --max-new-tokens 32") -> str:
        return f"{work} --max-memory cpu={32 * GB},0={budget}"

    pair = generators("llama", flags(16 * GB), "bigtorch", "transformers")
    yield Row("Cold start on the GPU, 4 GB llama", "ready_s", pair[:1], pair[1:], cold=True)
    runs = generators("llama", flags(2 * GB), "bigtorch", "accelerate")
    runs.append(llama_cpp_on_gpu("llama-gguf", 2 * GB / SIZES["llama"]))
    yield Row("Token, 4 GB llama, 2 GB on the GPU", "s_per_token", runs[:1], runs[1:])
    copy = Run("torch", None, f"peer_tasks.py pinned_copy {2 * GB}")
    yield Row("Pinned copy of half the 4 GB llama", "load_s", [copy], [])

    runs = generators("large", flags(32 * GB), "bigtorch", "transformers")
    runs.append(llama_cpp_on_gpu("large-gguf", 1))
    yield Row("Token, large, resident", "s_per_token", runs[:1], runs[1:])

    share = 8 * GB / LARGE_BYTES
    own = f"bigtorch-generate --json MODEL/model.gguf {flags(8 * GB)}"
    copy_drafts = f"{own} --dtype bf16 --draft DRAFT/model.gguf"
    ours = [
        *generators("large", flags(8 * GB), "bigtorch", "on the CPU"),
        Run("Q4_K_M draft", "large-gguf", copy_drafts, draft="large-Q4_K_M"),
    ]
    peers = [llama_cpp_on_gpu("large-gguf", share)]
    yield Row("Token, large in bf16, 8 GB on the GPU", "mean_s_per_token", ours, peers)
    ours = generators("large", flags(8 * GB, LONG_PROMPT), "bigtorch")
    peers = [llama_cpp_on_gpu("large-gguf", share, prompt=128)]
    yield Row("128-token prompt, large in bf16, 8 GB on the GPU", "prompt_s", ours, peers)
    for kind, size in QUANTISED_SIZES.items():
        model = f"large-{kind}"
        peers = [llama_cpp_on_gpu(model, share * SIZES["llama"] / size)]
        title = f"Token, large packed as {kind}, 8 GB on the GPU"
        yield Row(title, "s_per_token", [Run("bigtorch", model, own)], peers)
