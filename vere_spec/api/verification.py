"""`verify` and `falsify`."""

from __future__ import annotations

import io
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from vere_spec import watchdog
from vere_spec.api.inputs import PathLike, Paths, as_paths, load, make_settings, require_range, start_clock
from vere_spec.api.results import OUT_OF_TIME, FalsifyResult, PropertyResult, VerifyResult, joint_verdict
from vere_spec.budget import DEFAULT_TIMEOUT, Progress
from vere_spec.files.writing import check_output, write_atomically
from vere_spec.network.storage import named_models
from vere_spec.search.collect import collect, confirmed
from vere_spec.search.decide import decide, decide_all
from vere_spec.search.narrowing import narrowed
from vere_spec.search.verification import Decision, Verdict
from vere_spec.spec.property import Property
from vere_spec.spec.rules.properties import by_point

CONFIRMING_SECONDS = 60.0
"""The time that `falsify` reserves to replay its counterexamples in onnxruntime."""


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
    started, paths, decisions = time.monotonic(), as_paths(*properties), dict[Property, Decision]()
    read: list[Property] = []

    def result() -> VerifyResult:
        seconds = time.monotonic() - started
        results = PropertyResult.so_far(paths, read, decisions, seconds)
        return VerifyResult(joint_verdict(results), Path(model), arithmetic, results, seconds)

    watchdog.on_timeout(result)
    settings = make_settings(arithmetic, device, seed, attack)
    loaded, read = load(model, paths, may_join=True)
    model, read = model if named_models(Path(model)) else loaded.path, by_point(read)
    decide_all(loaded, read, settings, start_clock(loaded, read, timeout, threads, progress), decisions)
    return result()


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
    started, path = time.monotonic(), Path(output)

    def nothing(verdict: Verdict, message: str) -> FalsifyResult:
        return FalsifyResult(verdict, Path(model), Path(prop), None, 0, count, message, time.monotonic() - started)

    def written(x: np.ndarray, outputs: np.ndarray) -> FalsifyResult:
        watchdog.on_timeout(None)
        archive = io.BytesIO()
        np.savez(archive, x=x, outputs=outputs)
        write_atomically(path, archive.getvalue())
        cause = "time ran out" if collecting.spent else "the violations that were found lie in a tiny set"
        message = f"found only {len(x):,} of the {count:,} asked for: {cause}" if len(x) < count else ""
        return replace(nothing("violated", message), output=path, found=len(x))

    watchdog.on_timeout(lambda: nothing("unknown", OUT_OF_TIME))
    settings = make_settings("float", device, seed)
    loaded, (read,) = narrowed(*load(model, [Path(prop)]))
    model, prop = loaded.path, read.path
    require_range("count", count, 1, 2**27 // loaded.runtime.inputs)
    check_output(path, [*loaded.stored.files, read.path])
    budget = start_clock(loaded, [read], timeout, threads, progress)
    decision = decide(loaded, read, settings, budget)
    if not (witness := decision.witness):
        return nothing(decision.verdict, decision.reason or "the property holds, so there is no counterexample")

    collecting = budget.reserving(CONFIRMING_SECONDS)
    watchdog.on_timeout(lambda: written(witness.x[None], witness.y[None]))
    budget.report("Collecting counterexamples")
    x = collect(loaded, read, count + count // 20 + 8, np.random.default_rng(seed), collecting, witness.x[None])
    return written(*confirmed(loaded, read, x, count, budget, witness))
