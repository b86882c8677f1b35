"""The soundness campaign: random graphs and formulas, judged by onnxruntime, an exact MILP and the other engine.

Usage: python benchmarks/soundness.py --cases 100000 --seed 0 [--rules] [--jobs 2] [--graph NUMBER]
Prints counts by kind of case and every fault, and exits with 1 if there was one. tests/campaign/ makes the cases.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from campaign.cases import BaseTrial, Tally, Trial
from campaign.rules import RuleTrial
from threadpoolctl import threadpool_limits

from vere_spec.bounds.compiled.native import load_search
from vere_spec.budget import Budget


def start_worker() -> None:
    import torch

    torch.set_num_threads(1)
    threadpool_limits(1)
    load_search(Budget())


def run_graph(kind: type[BaseTrial], seed: int, folder: Path, number: int) -> Tally:
    try:
        return kind(seed, number, folder).run()
    except Exception:
        return Tally(faults=[f"seed {seed}, graph {number}: {traceback.format_exc()}"])


def tallies(run: Callable[[int], Tally], numbers: range, jobs: int) -> Iterator[Tally]:
    """In order. It stops if a worker crashes, where a `multiprocessing.Pool` would wait for ever."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), start_worker) as pool:
        running = deque(pool.submit(run, number) for number in numbers[: 8 * jobs])
        for number in numbers:
            if error := running[0].exception():
                raise SystemExit(f"at graph {number} or one of the next few: {error}")
            yield running.popleft().result()
            running.extend(pool.submit(run, later) for later in numbers[number - numbers[0] + 8 * jobs :][:1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=5000, help="stop after the graph that reaches this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rules", action="store_true", help="rule files: whole inputs, one-hot groups and two runs")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--graph", type=int, help="run only this graph, as a fault names it")
    options = parser.parse_args()
    return campaign(RuleTrial if options.rules else Trial, options)


def campaign(kind: type[BaseTrial], options: argparse.Namespace) -> int:
    numbers = range(options.cases) if options.graph is None else range(options.graph, options.graph + 1)
    total, started = Tally(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        run = partial(run_graph, kind, options.seed, Path(folder))
        for tally in tallies(run, numbers, options.jobs):
            total += tally
            for fault in tally.faults:
                print(fault, flush=True)
            if total.counts["cases"] >= options.cases:
                break
    for name, count in sorted(total.counts.items()):
        print(f"{count:>9,}  {name}")
    print(f"{len(total.faults):>9,}  faults, in {time.monotonic() - started:.0f} s")
    return int(bool(total.faults))


if __name__ == "__main__":
    sys.exit(main())
