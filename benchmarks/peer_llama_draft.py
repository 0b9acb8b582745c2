"""llama.cpp's speculative decoding, one prompt after another, with bigtorch-generate's JSON."""

import argparse
import json
import os
import re
import subprocess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--draft-tokens", required=True)
    parser.add_argument("--prompt", action="append", required=True)
    parser.add_argument("--max-new-tokens", required=True)
    args = parser.parse_args()
    command = ["llama-speculative-simple", "-m", args.model, "-md", args.draft]
    command += ["--spec-type", "draft-simple", "--spec-draft-n-max", args.draft_tokens]
    command += ["-n", args.max_new_tokens, "-t", str(len(os.sched_getaffinity(0)))]
    # A small context leaves RAM to the weights, which stay in the file's pages.
    command += ["--temp", "0", "-c", "256", "-lm", "mmap", "--no-repack"]
    command += ["--fit", "off", "-lv", "3"]
    tokens, seconds = 0, 0.0
    for prompt in args.prompt:
        done = subprocess.run([*command, "-p", prompt], capture_output=True, text=True, check=True)
        [(count, time)] = re.findall(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.stderr)
        tokens += int(count)
        seconds += float(time)
    print(json.dumps({"mean_s_per_token": seconds / tokens}))


if __name__ == "__main__":
    main()
