"""Run many drawn programs on 2, 3 and 4 ranks: ``make soak``.

For a short one: PYTHONPATH=test:. python -m any_order.soak --ranks 2 --programs 100 --seed 1
"""

import argparse
import itertools
import time

from any_order.machine import Ranks, explore, explore_training
from any_order.stock import Comparison, become_stock

import harness  # noqa: F401  (sets up the target before torch is imported)

SHARES = {2: 0.85, 3: 0.1, 4: 0.05}
BATCH = 100  # programs drawn from one seed
TRAINING_LOOPS = 75  # drawn on top of each batch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--ranks", type=int, choices=SHARES, help="run on this many ranks only")
    arguments = parser.parse_args()
    if arguments.programs < 1:
        parser.error("--programs must be at least 1")
    shares = {arguments.ranks: 1} if arguments.ranks else SHARES
    seeds = itertools.count(arguments.seed)
    for world_size, share in shares.items():
        start, programs = time.monotonic(), 0
        ranks, stock = Ranks(world_size), Ranks(world_size, become_stock)
        oracle = Comparison(ranks, stock)
        while programs < arguments.programs * share:
            seed, before = next(seeds), ranks.programs
            print(f"seed {seed}, after {programs} programs", end="\r", flush=True)
            # New processes each time: the models that stock FSDP1 leaks would slow them down.
            with ranks, stock:
                explore(oracle, BATCH, seed)
                programs += ranks.programs - before
                explore_training(oracle, TRAINING_LOOPS, seed)
        oracle.assert_most_training_was_compared()
        minutes = (time.monotonic() - start) / 60
        print(
            f"{world_size} ranks: {programs} programs, {ranks.programs - programs} training loops, "
            f"{ranks.actions} actions, {oracle.compared} compared with stock "
            f"({oracle.compared_trainings} of {oracle.trainings} trainings), "
            f"{oracle.refused} refused, no failure ({minutes:.1f} min)",
            flush=True,
        )


if __name__ == "__main__":
    main()
