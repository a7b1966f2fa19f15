"""Run many drawn programs on 2, 3 and 4 ranks: ``make soak``."""

import argparse
import itertools
import time

from any_order.machine import Ranks, explore
from any_order.stock import Comparison, become_stock

import harness  # noqa: F401  (sets up the target before torch is imported)

SHARES = {2: 0.85, 3: 0.1, 4: 0.05}
BATCH = 100  # programs drawn from one seed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    seeds = itertools.count(arguments.seed)
    for world_size, share in SHARES.items():
        start, compared = time.monotonic(), 0
        ranks, stock = Ranks(world_size), Ranks(world_size, become_stock)
        while ranks.programs < arguments.programs * share:
            seed = next(seeds)
            print(f"seed {seed}, after {ranks.programs} programs", end="\r", flush=True)
            with (
                ranks,
                stock,
            ):  # new processes: the models that stock FSDP1 leaks would slow them down
                compared += explore(Comparison(ranks, stock), BATCH, seed)
        minutes = (time.monotonic() - start) / 60
        print(
            f"{world_size} ranks: {ranks.programs} programs, {ranks.actions} actions, "
            f"{compared} compared with stock, "
            f"no failure ({minutes:.1f} min)",
            flush=True,
        )


if __name__ == "__main__":
    main()
