"""`check`, and the measurements that `repair` shares with it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vere_spec import watchdog
from vere_spec.api.behaviour import make_behaviour, make_domain
from vere_spec.api.inputs import (
    ColumnNames,
    PathLike,
    Paths,
    as_columns,
    as_paths,
    certificate_writer,
    given_and_kept,
    load,
    make_settings,
    read_rows,
    start_clock,
)
from vere_spec.api.results import EXIT_CODES, OUT_OF_TIME, Change, PropertyResult, RepairResult, joint_verdict
from vere_spec.budget import DEFAULT_TIMEOUT, Budget, Progress
from vere_spec.errors import InputError
from vere_spec.metrics.conflicts import RowsInRegion, rows_in_regions
from vere_spec.metrics.drift import Drift, measure_drift, measure_safety, measuring_seconds
from vere_spec.metrics.evidence import lack_of_evidence
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.repairer.guard import method as guard
from vere_spec.search.attacks import attack
from vere_spec.search.decide import check_sizes, decide_all, find_violations
from vere_spec.search.falsifier import affordable
from vere_spec.search.narrowing import narrowed
from vere_spec.search.pairs import plain_inputs
from vere_spec.search.verification import Decision
from vere_spec.spec.property import Property
from vere_spec.spec.rules.properties import by_point

GUESSED = "what it changed is measured on a guess at the inputs; pass --data to measure it on real rows"


def check(
    original: PathLike,
    repaired: PathLike,
    *properties: Paths,
    keep: Paths = (),
    domain: PathLike | None = None,
    data: PathLike | None = None,
    label_column: ColumnNames = (),
    skip_column: ColumnNames = (),
    decision: str | None = None,
    min_agreement: float | None = None,
    min_class_agreement: float | None = None,
    max_deviation: float | None = None,
    max_accuracy_loss: float | None = None,
    counterexamples: PathLike | None = None,
    certificate: PathLike | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    arithmetic: str = "float",
    device: str = "cpu",
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RepairResult:
    """Prove the properties of `repaired`, and measure it against `original`.

    `counterexamples` is a data file of the repair's own, for the RSR. `certificate` gets the proofs.
    """
    started, paths = time.monotonic(), as_paths(*properties)
    every, decisions = as_paths(paths, keep), dict[Property, Decision]()
    parts: list[Property] = []
    is_guard, rows = False, tuple[RowsInRegion, ...]()
    writer = certificate_writer(certificate)

    def judged(drift: Drift | None) -> RepairResult:
        files, seconds = (Path(original), Path(repaired)), time.monotonic() - started
        results = PropertyResult.so_far(every, parts, decisions, seconds)
        results = tuple(replace(found, kept=found.path not in paths) for found in results)
        verdict = joint_verdict(results)
        if drift is None:
            message, code = f"what changed is not measured: {OUT_OF_TIME}", 1 if verdict == "violated" else 3
        elif drift.shortfall:
            message, code = drift.shortfall, 1
        else:
            message, code = guard.UNCHANGED if is_guard else GUESSED * drift.guessed, EXIT_CODES[verdict]
        result = RepairResult(
            verdict,
            "missed" if code else "passed",
            message,
            code,
            *files,
            arithmetic,
            seconds,
            results,
            rows_in_regions=rows,
            certificate=writer.write(new, decisions) if writer and verdict == "holds" else None,
        )
        return with_drift(result, drift) if drift else result

    watchdog.on_timeout(lambda: judged(None))
    settings = make_settings(arithmetic, device, seed)
    old, read = load(original, paths and every)
    new = Model.load(repaired, old.runtime.input_shape)
    _check_alike(old, new, read[0])
    if writer:
        writer.admit(new, read)
    new, read = narrowed(new, read)
    old = old.part(old.runtime.names_like(new.runtime))
    original, repaired, parts = old.path, new.path, by_point(read)
    given, kept = given_and_kept(read, paths)
    limits = min_agreement, min_class_agreement, max_deviation, max_accuracy_loss
    columns = as_columns(label_column, skip_column)
    behaviour = make_behaviour(
        old, given, make_domain(old, given, domain, data, columns, seed, 0, kept), decision, *limits
    )
    own, rows = {}, rows_in_regions(old, read, behaviour)
    if counterexamples is not None:
        x = read_rows(counterexamples, old, columns).x.astype(old.runtime.input_type)
        own = {prop: x[prop.margin(x, old(x)) <= 0] for prop in given if not prop.relation}

    budget = start_clock(timeout, threads, progress)
    decide_all(new, parts, replace(settings, certify=bool(writer)), budget.reserving(measuring_seconds(old)), decisions)
    budget.report("Measuring")
    if is_guard := guard.is_guarded(old, new, given + kept):
        drift = guard.measure(old, new, given + kept, behaviour, seed)
    else:
        broken = given + [prop for prop in kept if attack(old, prop, settings, budget)]  # these had to change too
        drift = measure_drift(old, new, broken, behaviour, seed, lack_of_evidence(old, broken, behaviour))
    watchdog.on_timeout(lambda: judged(drift))
    before = find_violations(old, given, settings, budget.capped(20), every=True)
    witnesses = {prop: plain_inputs(prop, found.witness) for prop, found in before.items() if found.witness}
    return replace(
        with_safety(judged(drift), old, new, read, own, witnesses, None, seed, budget),
        before=tuple(PropertyResult.of(prop, before[prop]) for prop in witnesses),
        seconds=time.monotonic() - started,
    )


def _check_alike(old: Model, new: Model, prop: Property) -> None:
    check_sizes(new, prop)
    sizes = [[port.size for port in model.runtime.output_ports] for model in (old, new)]
    if sizes[0] != sizes[1] or len(old.runtime.labels) != len(new.runtime.labels):
        names = [", ".join(repr(value.name) for value in model.stored.proto.graph.output) for model in (old, new)]
        raise InputError(f"{new.path}: its outputs ({names[1]}) do not match those of {old.path} ({names[0]})")


def with_drift(result: RepairResult, drift: Drift) -> RepairResult:
    return replace(result, drift=drift, agreement=drift.worst.overall.percent if drift.worst else None)


def with_safety(
    result: RepairResult,
    old: Model,
    new: Model,
    properties: Sequence[Property],
    counterexamples: dict[Property, np.ndarray],
    witnesses: dict[Property, np.ndarray],
    samples: int | None,
    seed: int,
    budget: Budget,
) -> RepairResult:
    """Add the metrics that no limit depends on. They use their own random stream, so their points are fresh."""
    budget.report("Measuring", stage="")
    rng, count = np.random.default_rng([seed, 2024]), samples or affordable(old.function, 2000, least=200)
    safety = measure_safety(old, new, properties, counterexamples, count, rng, budget, witnesses)
    return replace(
        result,
        rsr=safety.rsr.percent,
        generalization=safety.generalization.percent,
        drawdown=safety.drawdown.percent,
        safety=safety,
        changes=weight_changes(old, new),
    )


def weight_changes(old: Model, new: Model) -> tuple[Change, ...]:
    """The change in each layer; empty if the two models do not have the same layers."""
    before, after = old.graph, new.graph
    if not (isinstance(before, Network) and isinstance(after, Network) and before.layers == after.layers):
        return ()
    changes = []
    for number, node in enumerate(before.layers, 1):
        first, second = before.weighted(node), after.weighted(node)
        if first.weight.shape != second.weight.shape:
            return ()
        if np.array_equal(first.weight, second.weight) and np.array_equal(first.bias, second.bias):
            continue
        weights = (second.weight - first.weight).reshape(len(first.bias), -1)
        sizes = np.abs(np.column_stack([weights, second.bias - first.bias]))
        counts = int(sizes.any(axis=1).sum()), int(np.count_nonzero(sizes))
        changes.append(Change(number, before.nodes[node].name, *counts, float(sizes.max()), float(sizes.sum())))
    return tuple(changes)
