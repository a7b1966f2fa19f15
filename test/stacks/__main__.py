"""Compare the losses, weights and collectives of each case with those on stock torch."""

import argparse
import sys

from same_as_stock.sides import SECONDS_PER_PROGRAM, run_both_sides
from same_as_stock.trace import COLLECTIVE, VALUE, difference

# The names are listed here because importing a job imports its stack, and patches torch for it.
JOBS = {
    "stacks.trl_job": [
        f"trl-{trainer}-{api}"
        for trainer in ("sft_full", "sft_lora", "dpo_full", "grpo_full")
        for api in ("fsdp1", "fsdp2")
    ],
    "stacks.titan_job": ["titan-fsdp_bf16", "titan-fsdp_never", "titan-qwen_tied", "titan-tp2"],
}


def compare(job, names):
    """Print each case's outcome, and return how many are the same as on stock."""
    # One more program's time is for the imports.
    stock, ours = run_both_sides(job, names, timeout=SECONDS_PER_PROGRAM * (len(names) + 1))
    same = 0
    for name in names:
        if message := difference(stock[name], ours[name]):
            print(f"{name:20} FAILED\n{message}", flush=True)
            continue
        same += 1
        lines = [line for rank in stock[name] for line in rank]
        values = sum(line.startswith(VALUE) for line in lines)
        collectives = sum(line.startswith(COLLECTIVE) for line in lines)
        print(f"{name:20} ok: {values} values and {collectives} collectives", flush=True)
    return same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose name has one of these")
    words = parser.parse_args().words or [""]
    known = [name for names in JOBS.values() for name in names]
    for word in words:
        if not any(word in name for name in known):
            parser.error(f"no case has {word!r} in its name; there are {', '.join(known)}")
    same = total = 0
    for job, names in JOBS.items():
        if chosen := [name for name in names if any(word in name for word in words)]:
            same += compare(job, chosen)
            total += len(chosen)
    print(f"{same} of {total} cases are the same as on stock")
    return int(same < total)


if __name__ == "__main__":
    sys.exit(main())
