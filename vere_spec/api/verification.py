"""`verify` and `falsify`."""

from __future__ import annotations

import io
import time
from pathlib import Path

import numpy as np

from vere_spec.api.inputs import PathLike, Paths, as_paths, load, make_settings, require_range, start_clock
from vere_spec.api.results import FalsifyResult, PropertyResult, VerifyResult, joint_verdict
from vere_spec.budget import DEFAULT_TIMEOUT, Progress
from vere_spec.files.writing import check_output, write_atomically
from vere_spec.verifier.collect import collect_confirmed
from vere_spec.verifier.decide import decide, decide_all


def verify(
    model: PathLike,
    *properties: Paths,
    timeout: float | None = DEFAULT_TIMEOUT,
    arithmetic: str = "float",
    device: str = "cpu",
    seed: int = 0,
    threads: int | None = None,
    attack: bool = True,
    progress: Progress | None = None,
) -> VerifyResult:
    """Prove each property or find a counterexample. `timeout` is for all of them together.

    `attack=False` switches the falsifier off, to test the prover alone.
    """
    started, settings = time.monotonic(), make_settings(arithmetic, device, seed, attack)
    loaded, read = load(model, as_paths(*properties))
    decisions = decide_all(loaded, read, settings, start_clock(loaded, read, timeout, threads, progress))
    results = tuple(PropertyResult.of(prop, decisions[prop]) for prop in read)
    return VerifyResult(joint_verdict(results), loaded.path, arithmetic, results, time.monotonic() - started)


def falsify(
    model: PathLike,
    prop: PathLike,
    output: PathLike,
    *,
    count: int = 1000,
    timeout: float | None = DEFAULT_TIMEOUT,
    device: str = "cpu",
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> FalsifyResult:
    """Write up to `count` distinct counterexamples to an `.npz` file: `x` [points, inputs] and `outputs`."""
    started, settings, path = time.monotonic(), make_settings("float", device, seed), Path(output)
    loaded, (read,) = load(model, [Path(prop)])
    require_range("count", count, 1, 2**27 // loaded.runtime.inputs)
    check_output(path, [*loaded.stored.files, read.path])
    budget = start_clock(loaded, [read], timeout, threads, progress)
    decision = decide(loaded, read, settings, budget)
    if not decision.witness:
        message = decision.reason or "the property holds, so there is no counterexample"
        return FalsifyResult(
            decision.verdict, loaded.path, read.path, None, 0, count, message, time.monotonic() - started
        )

    budget.report("Collecting counterexamples")
    x, outputs = collect_confirmed(loaded, read, count, np.random.default_rng(seed), budget, decision.witness)
    archive = io.BytesIO()
    np.savez(archive, x=x, outputs=outputs)
    write_atomically(path, archive.getvalue())
    cause = "time ran out" if budget.spent else "the violations that were found lie in a tiny set"
    message = f"found only {len(x):,} of the {count:,} asked for: {cause}" if len(x) < count else ""
    return FalsifyResult("violated", loaded.path, read.path, path, len(x), count, message, time.monotonic() - started)
