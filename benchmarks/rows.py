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
        if self.metric in ("s_per_token", "mean_s_per_token", "prompt_s"):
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


def generation_rows() -> Iterator[Row]:
    python = ("transformers", "accelerate")
    for budget in (GB, 2 * GB, 3 * GB):
        flags = decoding("llama", budget)
        ours = generators("llama", flags, "bigtorch")
        peers = [*generators("llama", flags, *python), llama_cpp("llama-gguf", 0, 3, fits=False)]
        leave = budget + 800_000_000
        title = f"Token, llama, budget {budget // GB} GB, {leave / GB} GB of RAM left"
        yield Row(title, "s_per_token", ours, peers, cold=True, leave=leave)

    for model in SIZES:
        ours = generators(model, decoding(model), "bigtorch", "mmap")
        peers = generators(model, decoding(model), "transformers")
        plain = Run("plain module", model, "bigtorch-bench plain MODEL 12")
        yield Row(f"Warm start, {model}, all resident", "ready_s", ours, peers)
        native = [llama_cpp("llama-gguf", 0, 6)] if model == "llama" else []
        yield Row(f"Token, {model}, all resident", "s_per_token", [*ours, plain], peers + native)
        yield Row(f"Cold start, {model}, all resident", "ready_s", ours[:1], peers, cold=True)

    flags = decoding("llama", 2 * GB)
    ours = generators("llama", flags, "bigtorch", "mmap")
    peers = generators("llama", flags, "transformers")
    yield Row("Warm start, llama, budget 2 GB", "ready_s", ours, peers)
    yield Row("Cold start, llama, budget 2 GB", "ready_s", ours[:1], peers, cold=True)

    halves = [(model, SIZES[model] // 2) for model in ("smollm2", "deep")]
    for model, budget in [("llama", GB), ("llama", 2 * GB), ("llama", 3 * GB), *halves]:
        flags = decoding(model, budget)
        title = f"Token, {model}, budget {budget / GB:.2g} GB, RAM to spare"
        ours = generators(model, flags, "bigtorch", "mmap")
        yield Row(title, "s_per_token", ours, generators(model, flags, *python))

    first = f"--token-ids 1 --max-new-tokens 1 --max-memory cpu={2 * GB}"
    pair = generators("llama-bin", first, "bigtorch", "accelerate")
    yield Row("Cold start, .bin shards, budget 2 GB", "ready_s", pair[:1], pair[1:], cold=True)

    prompt = f"{LONG_PROMPT} --max-memory cpu={2 * GB}"
    ours = [
        Run("bigtorch", "llama", f"bigtorch-generate --json MODEL {prompt}"),
        Run("in bf16", "llama", f"bigtorch-generate --json MODEL {prompt} --dtype bf16"),
    ]
    fp32 = f"peer_generate.py transformers MODEL {prompt} --dtype float32"
    peers = [*generators("llama", prompt, "transformers"), Run("transformers fp32", "llama", fp32)]
    peers.append(llama_cpp("llama-gguf", 128, 0))
    yield Row("128-token prompt, budget 2 GB", "prompt_s", ours, peers)
    ours = generators("llama", LONG_PROMPT, "bigtorch")
    yield Row("128-token prompt, all resident", "prompt_s", ours, peers[-1:])


def quantised_rows() -> Iterator[Row]:
    """Both sides run the same file, which llama-quantize made of llama."""

    def ours(model: str, flags: str) -> list[Run]:
        return [Run("bigtorch", model, f"bigtorch-generate --json MODEL/model.gguf {flags}")]

    for kind, size in QUANTISED_SIZES.items():
        model = f"llama-{kind}"
        flags = "--token-ids 1 --max-new-tokens 16"
        peers = [llama_cpp(model, 0, 16)]
        yield Row(f"Token, {kind}, all resident", "s_per_token", ours(model, flags), peers)
        peers = [llama_cpp(model, 128, 0)]
        yield Row(f"128-token prompt, {kind}", "prompt_s", ours(model, LONG_PROMPT), peers)
        half = ours(model, decoding(model, size // 2))
        peers = [llama_cpp(model, 0, 3, fits=False)]
        title = f"Token, {kind}, half the file as the budget, RAM squeezed"
        yield Row(title, "s_per_token", half, peers, cold=True, leave=size // 2 + 400_000_000)


def draft_rows(questions: list[str] = QUESTIONS) -> Iterator[Row]:
    """The questions run one after another. A token without a draft takes the same time whatever the
    text, so those runs make few."""
    chats = (f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in questions)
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
    title = "Token with the 135M draft, SmolLM2-1.7B, half its size as the budget, RAM squeezed"
    yield Row(title, "mean_s_per_token", ours, peers, cold=True, leave=budget + 800_000_000)


def batch_rows() -> Iterator[Row]:
    """llama-bench has no batches, so it times one pass over eight tokens, which is no more work."""
    batch = " ".join(f"--token-ids {token}" for token in range(2, 9))
    for place, budget in (("all resident", None), ("budget 2 GB, 2.8 GB of RAM left", 2 * GB)):
        one = decoding("llama", budget)
        ours = generators("llama", f"{one} {batch}", "bigtorch")
        ours.append(Run("one prompt", "llama", f"bigtorch-generate --json MODEL {one}"))
        peers = generators("llama", f"{one} {batch}", "transformers")
        peers.append(llama_cpp("llama-gguf", 8, 0, fits=not budget))
        leave = budget + 800_000_000 if budget else None
        title = f"Token in a batch of eight, llama, {place}"
        yield Row(title, "s_per_token", ours, peers, cold=bool(budget), leave=leave)


def task_row(title: str, model: str | None, task: str, peer: str | None, cold: bool = False) -> Row:
    peers = [Run(peer, model, f"peer_tasks.py {task}")] if peer else []
    return Row(title, "load_s", [Run("bigtorch", model, f"bigtorch-bench {task}")], peers, cold)


def task_rows() -> Iterator[Row]:
    for model in SIZES:
        row = task_row(f"Cold read, {model}", model, "read MODEL", None, cold=True)
        for reader in ("safetensors", "fastsafetensors", "runai"):
            row.peers.append(Run(reader, model, f"peer_tasks.py read MODEL {reader}"))
        if model == "llama":
            row.peers.append(Run("torch.load", "llama-bin", "peer_tasks.py read MODEL torch"))
        yield row
    yield task_row("Load as fp32, llama", "llama", "cast MODEL", "transformers")
    yield task_row("Empty init, 1000 x Linear(10000, 10000)", None, "init_linear", "accelerate")
    yield task_row("Empty init, 70B Llama", "llama-70b", "init_llama MODEL", "accelerate")
    fills = [Run(name, None, f"bigtorch-bench fill {name}") for name in ("skip", "ordinary")]
    yield Row("EmptyInit, Linear(10000, 10000)", "load_s", fills[:1], fills[1:])
    for count in (4000, 40_000):
        yield task_row(f"Device map, {count:,} tensors", None, f"plan {count}", "accelerate")
    for count in (1000, 10_000):
        title = f"Load and dispatch {count:,} tiny tensors"
        yield task_row(title, f"tiny-{count}", f"tiny MODEL {count}", "accelerate")
    for count in (10_000, 100_000):
        yield task_row(f"Open {count:,} tensors", f"tiny-{count}", "open MODEL", None)
    yield task_row("save_model, llama", "llama", "save MODEL OUT", "transformers")
    yield task_row("convert, .bin shards", "llama-bin", "convert MODEL OUT", "safetensors")
    yield task_row("Flatten and restore, llama", "llama", "flatten MODEL", "torch")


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
