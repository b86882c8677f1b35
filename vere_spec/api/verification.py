"""`verify` and `falsify`."""

from __future__ import annotations

import io
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vere_spec import watchdog
from vere_spec.api.inputs import (
    PathLike,
    Paths,
    as_paths,
    certificate_writer,
    load,
    make_settings,
    require_range,
    start_clock,
    with_named_files,
)
from vere_spec.api.results import OUT_OF_TIME, FalsifyResult, PropertyResult, VerifyResult, joint_verdict
from vere_spec.budget import DEFAULT_TIMEOUT, Progress
from vere_spec.files.writing import check_output, write_atomically
from vere_spec.network.storage import named_models
from vere_spec.search.collect import counterexamples
from vere_spec.search.decide import decide_all
from vere_spec.search.narrowing import narrowed
from vere_spec.search.proof import Witness
from vere_spec.search.shares.census import Shares, count_all
from vere_spec.search.verification import Decision, Verdict
from vere_spec.spec.property import Property
from vere_spec.spec.rules.properties import by_point

CONFIRMING_SECONDS = 60.0
"""The time that `falsify` reserves to replay its counterexamples in onnxruntime."""
OTHER_RULES_SECONDS = 20.0
"""Once one rule of a file is violated, `falsify` looks this long for violations of the others."""
SHARES_SECONDS, LONGEST_SHARES = 3.0, 60.0
"""How long `verify` counts who is treated fairly: with no time limit of the user's, and at most with one."""
REPORTING_SECONDS = 0.8
"""The counting leaves so much of the limit, so that the command ends within it."""


def verify(
    model: PathLike,
    *properties: Paths,
    timeout: float | None = DEFAULT_TIMEOUT,
    arithmetic: str = "float",
    device: str = "cpu",
    seed: int = 0,
    threads: int | None = None,
    attack: bool = True,
    shares: float | None = None,
    certificate: PathLike | None = None,
    progress: Progress | None = None,
) -> VerifyResult:
    """Prove each property or find a counterexample. `timeout` is for all of them together.

    `attack=False` switches the falsifier off, to test the prover alone. `shares` is the most seconds to spend on the
    shares of violated `ignores` rules: by default 3, or up to 60 of a `timeout` that is shorter than the default.
    `certificate` gets the proofs, for `vere-spec-audit`, if every property holds.
    """
    started, paths, decisions = time.monotonic(), as_paths(*properties), dict[Property, Decision]()
    read: list[Property] = []
    counted: dict[Property, Shares] = {}
    writer = certificate_writer(certificate)

    def result() -> VerifyResult:
        seconds = time.monotonic() - started
        results = PropertyResult.so_far(paths, read, decisions, seconds, counted)
        verdict = joint_verdict(results)
        written = writer.write(loaded, decisions) if writer and verdict == "holds" else None
        return VerifyResult(verdict, Path(model), arithmetic, results, time.monotonic() - started, written)

    watchdog.on_timeout(result)
    settings = make_settings(arithmetic, device, seed, attack, bool(writer))
    require_range("shares", shares, 0)
    loaded, read = load(model, paths, may_join=True)
    if writer:
        writer.admit(loaded, read)
    model, read = model if named_models(Path(model)) else loaded.path, by_point(read)
    decide_all(loaded, read, settings, budget := start_clock(timeout, threads, progress), decisions)
    brief = SHARES_SECONDS if shares is None else shares
    if shares is None:
        shares = SHARES_SECONDS if timeout is None or timeout >= DEFAULT_TIMEOUT else LONGEST_SHARES
    violated = [prop for prop in read if prop in decisions and decisions[prop].verdict == "violated"]
    counting = budget.reserving(REPORTING_SECONDS).capped(shares)
    count_all(loaded, violated, settings.arithmetic, counting, brief, counted)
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
    """Write up to `count` distinct counterexamples to an `.npz` file: `x` [points, inputs] and `outputs`.

    A rule file's violated rules share the count, and `rule` [points] names each point's. If one is over two runs,
    `second_x` and `second_outputs` have the other run.
    """
    started, path = time.monotonic(), Path(output)

    def nothing(verdict: Verdict, message: str) -> FalsifyResult:
        return FalsifyResult(verdict, Path(model), Path(prop), None, 0, count, message, time.monotonic() - started)

    def written() -> FalsifyResult:
        watchdog.on_timeout(None)
        witnesses = [witness for each in found.values() for witness in each][:count]
        rules = [each.name for each in found for _ in found[each] if each.rule][:count]
        write_atomically(path, _archive(witnesses, rules))
        cause = "time ran out" if collecting.spent else "the violations that were found lie in a tiny set"
        message = f"found only {len(witnesses):,} of the {count:,} asked for: {cause}" * (len(witnesses) < count)
        return replace(nothing("violated", message), output=path, found=len(witnesses), rules=dict(Counter(rules)))

    watchdog.on_timeout(lambda: nothing("unknown", OUT_OF_TIME))
    settings = make_settings("float", device, seed)
    loaded, read = narrowed(*load(model, [Path(prop)]))
    model = loaded.path
    require_range("count", count, 1, 2**27 // loaded.runtime.inputs)
    check_output(path, [*loaded.stored.files, *with_named_files(prop)])
    budget = start_clock(timeout, threads, progress)
    decisions = decide_all(loaded, read, settings, budget, until_violated=True)
    rest = [each for each in read if each not in decisions or decisions[each].timed_out]
    if rest and any(decision.witness for decision in decisions.values()):
        decisions |= decide_all(
            loaded, rest, settings, budget.capped(min(budget.seconds_left / 2, OTHER_RULES_SECONDS))
        )
    if not (found := {each: [witness] for each in read if (witness := decisions[each].witness)}):
        each, decision = min(decisions.items(), key=lambda item: item[1].verdict == "holds")
        if decision.verdict == "holds" and each.rule:
            return nothing(decision.verdict, "every rule holds, so there is no counterexample")
        reason = f"{each.name}: " * bool(each.rule) + decision.reason
        return nothing(decision.verdict, reason or "the property holds, so there is no counterexample")

    collecting, rng = budget.reserving(CONFIRMING_SECONDS), np.random.default_rng(seed)
    watchdog.on_timeout(written)
    budget.report("Collecting counterexamples")
    for done, each in enumerate(found):
        share = (count - sum(map(len, list(found.values())[:done]))) // (len(found) - done)
        turn = collecting.capped(collecting.seconds_left / (len(found) - done))
        found[each] = counterexamples(loaded, each, found[each][0], max(1, share), rng, turn, budget)
    return written()


def _archive(witnesses: list[Witness], rules: list[str]) -> bytes:
    runs = {"": witnesses}
    if any(witness.second for witness in witnesses):
        runs["second_"] = [witness.second or witness for witness in witnesses]
    arrays: dict[str, Any] = {"rule": np.array(rules)} if rules else {}
    for prefix, each in runs.items():
        arrays |= {
            f"{prefix}x": np.array([run.x for run in each]),
            f"{prefix}outputs": np.array([run.y for run in each]),
        }
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    return archive.getvalue()
