"""`repair`."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from vere_spec import watchdog
from vere_spec.api.behaviour import DATA_SHOWN, make_behaviour, make_domain
from vere_spec.api.comparison import GUESSED, with_drift, with_safety
from vere_spec.api.inputs import (
    ColumnNames,
    PathLike,
    Paths,
    as_columns,
    as_paths,
    certificate_writer,
    given_and_kept,
    layer_number,
    load,
    make_settings,
    require_choice,
    require_range,
    start_clock,
    with_named_files,
)
from vere_spec.api.results import OUT_OF_TIME, PropertyResult, RepairResult, joint_verdict
from vere_spec.budget import DEFAULT_TIMEOUT, Progress
from vere_spec.errors import InputError
from vere_spec.files.writing import check_output
from vere_spec.metrics.conflicts import rows_in_regions
from vere_spec.metrics.drift import measuring_seconds
from vere_spec.network.graph import Network
from vere_spec.network.importer import Guarded
from vere_spec.network.model import Model
from vere_spec.network.nnet import dense_layers
from vere_spec.network.storage import check_format, format_of
from vere_spec.repairer import regions
from vere_spec.repairer.guard import method as guard
from vere_spec.repairer.standing import Standing
from vere_spec.repairer.task import Options
from vere_spec.search.narrowing import narrowed

TRY_GUARD = "If the graph may gain nodes, --method guard changes no safe output and needs no data."
GUARD_LAST = "To change weights, repair the model from before the guard, and then guard the result."


def repair(
    model: PathLike,
    *properties: Paths,
    output: PathLike | None = None,
    method: str = "auto",
    norm: Any = "linf",
    layer: int | None = None,
    samples: int | None = None,
    proof: bool = True,
    rewrite_region: bool = False,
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
    certificate: PathLike | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    arithmetic: str = "float",
    device: str = "cpu",
    seed: int = 0,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RepairResult:
    """Change the model's weights until the properties, and those to `keep`, are proved; then write it to `output`.

    A repair that fails, or that changes more behaviour than the limits allow, writes nothing. A torch module's
    repaired copy is the result's `module`, and is written only if `output` is given. `certificate` gets the proofs of
    the written model.
    """
    started, paths = time.monotonic(), as_paths(*properties)
    nothing = RepairResult("unknown", "timeout", OUT_OF_TIME, 3, Path(model), None, arithmetic, 0.0, method=method)
    standing, way_on, writer = Standing(), "", certificate_writer(certificate)

    def without_model(result: RepairResult) -> RepairResult:
        """With what the best candidate was, unless the result has its figures, and with another way on."""
        best = None if result.drift else standing.best
        words = result.message, f"The best candidate, from round {best.round}: {best}." if best else "", way_on
        return replace(result, message=_sentences(*words), best=best, seconds=time.monotonic() - started)

    watchdog.on_timeout(lambda: without_model(nothing))
    settings = make_settings(arithmetic, device, seed, certify=bool(writer))
    require_choice("method", method, regions.METHODS)
    require_choice("norm", norm, ("linf", "l1"))
    is_guard = method == "guard"
    if is_guard and layer is not None:
        raise InputError("--method guard changes no layer, so it takes no --layer")
    if writer and is_guard:
        raise InputError("--certificate cannot cover the nodes that --method guard adds. Choose another method.")
    if writer and not proof:
        raise InputError("--certificate needs a proof, so it cannot be given with --no-proof")
    loaded = load(model, paths and as_paths(paths, keep))
    old, read = narrowed(*loaded, with_fractions=is_guard)
    require_range("samples", samples, 1, 2**27 // old.runtime.inputs)
    given, kept = given_and_kept(read, paths)
    path = _output_path(old, output, with_named_files(paths, keep, domain, data), is_guard)
    if writer:
        writer.admit(*loaded, path)
    limits = min_agreement, min_class_agreement, max_deviation, max_accuracy_loss
    columns = as_columns(label_column, skip_column)
    behaviour = make_behaviour(
        old,
        given,
        make_domain(old, given, domain, data, columns, seed, 0 if is_guard else DATA_SHOWN, kept),
        decision,
        *limits,
    )
    options = Options(method, norm, None if layer is None else layer_number(old, layer), samples, proof, rewrite_region)
    nothing = replace(nothing, rows_in_regions=rows_in_regions(old, read, behaviour))
    way_on = "" if is_guard or old.stored.export or any(prop.relation for prop in read) else TRY_GUARD
    budget = start_clock(timeout, threads, progress)

    # One BLAS thread is as fast on matrices this small, and makes the weights the same on any number of cores.
    if not is_guard:
        import scipy.linalg  # noqa: F401  # its own BLAS must be loaded to be limited

    with threadpool_limits(1, user_api="blas"):
        searching = budget.reserving(measuring_seconds(old))
        search = guard.repair if is_guard else partial(regions.repair, standing=standing)
        try:
            outcome, known, found, boxes, undecided = search(old, given, kept, behaviour, options, settings, searching)
        except InputError as refusal:
            has_layers = isinstance(old.graph, Network) and bool(old.graph.layers)
            conflicts = (rows.message for rows in nothing.rows_in_regions)
            ways_on = GUARD_LAST * (isinstance(old.graph, Guarded) and not is_guard), way_on * (not has_layers)
            raise InputError(_sentences(str(refusal), *conflicts, *ways_on)) from None
        before = tuple(PropertyResult.of(prop, each, prop not in given) for prop, each in known.items() if each.witness)
        result = RepairResult(
            "violated" if before and not undecided else "unknown",
            "timeout" if undecided else "failed",
            outcome.failure,
            3 if undecided else 1,
            old.path,
            None,
            arithmetic,
            0.0,
            neurons=outcome.neurons,
            method=method,
            rounds=outcome.rounds,
            boxes=boxes,
            before=before,
            rows_in_regions=nothing.rows_in_regions,
        )
        if not (outcome.model and outcome.drift):
            if way_on and before and (clash := guard.contradiction(old, read)):
                result = replace(result, verdict="violated", status="failed", message=clash, exit_code=1)
                return replace(result, seconds=time.monotonic() - started)
            return without_model(result)
        new, drift = outcome.model, outcome.drift

        def finished(result: RepairResult) -> RepairResult:
            watchdog.on_timeout(None)
            if drift.shortfall:
                result = replace(result, message=f"the best repair changes too much: {drift.shortfall}")
                forced = sum(100 * (rows.forbidden or 0) / rows.rows for rows in result.rows_in_regions)
                missed = (figure for figure in drift.figures if figure.kind == "accuracy" and not figure.met)
                if all(figure.meets(forced) for figure in missed):  # a guard too gets the forbidden labels wrong
                    return without_model(result)
            else:
                if path:
                    new.save(path)
                results = tuple(PropertyResult.of(prop, outcome.decisions[prop], prop not in given) for prop in read)
                module = new.stored.export.module if new.stored.export else None
                result = replace(result, output=path, properties=results, module=module)
                result = _written(result, new is old, outcome.remark)
                if writer and result.verdict == "holds":
                    result = replace(result, certificate=writer.write(new, outcome.decisions))
            return replace(result, seconds=time.monotonic() - started)

        result = with_drift(result, drift)
        watchdog.on_timeout(lambda: finished(result))  # it is proved and gated; only further metrics are to come
        if is_guard:  # it has no counterexamples of its own
            brief, black_box = budget.capped(guard.SAMPLING_SECONDS), old.black_box(old.runtime.output_names)
            return finished(with_safety(result, black_box, new, read, {}, found, samples or guard.SAMPLES, seed, brief))
        count = samples or max(map(len, found.values()), default=None)
        return finished(with_safety(result, old, new, read, found, {}, count, seed, budget))


def _sentences(first: str, *others: str) -> str:
    rest = " ".join(filter(None, others))
    return f"{first.removesuffix('.')}. {rest}" if rest else first


def _written(result: RepairResult, unchanged: bool, remark: str) -> RepairResult:
    verdict = joint_verdict(result.properties)
    done = "written" if result.output else "returned"
    if unchanged:
        state = "already holds" if verdict == "holds" else "has no known violation"
        message = f"the model {state}, and is {done} unchanged"
        return replace(result, verdict=verdict, status="unchanged", message=message, exit_code=0)
    remarks = [remark] if remark else [GUESSED] if result.drift and result.drift.guessed else []
    if verdict == "holds":
        return replace(result, verdict=verdict, status="repaired", message="".join(remarks), exit_code=0)
    state = "still violates" if verdict == "violated" else "is not proved"
    message = "; ".join([f"the best model is {done}, but it {state}", *remarks])
    return replace(result, verdict=verdict, status="unproved", message=message, exit_code=int(verdict == "violated"))


def _output_path(model: Model, output: PathLike | None, inputs: list[Path], is_guard: bool) -> Path | None:
    if model.stored.export and output is None:
        return None
    stem = Path(model.path.name.removesuffix(".gz")).stem
    suffix = ".nnet" if format_of(model.path) == ".nnet" and not is_guard else ".onnx"
    path = model.path.with_name(f"{stem}.repaired{suffix}") if output is None else Path(output)
    check_output(path, [*model.stored.files, *inputs])
    check_format(model.stored, path)
    if format_of(path) == ".nnet":
        if is_guard:
            raise InputError(f"{path}: a .nnet file cannot hold a guard. Write an .onnx file.")
        dense_layers(model.network, str(path))
    return path
