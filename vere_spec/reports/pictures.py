"""Which pictures a report has, and their captions. A picture that cannot be drawn is replaced by a note."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vere_spec.api.behaviour import DATA_SHOWN, make_domain
from vere_spec.api.inputs import PathLike, as_columns, as_paths, given_and_kept, load
from vere_spec.files.columns import Columns
from vere_spec.files.data import class_labels, read_data
from vere_spec.files.json_values import json_value
from vere_spec.metrics.domain import Boxes, Domain
from vere_spec.metrics.reading import Rule, decide, label_margins
from vere_spec.network.model import Model
from vere_spec.reports import drawing
from vere_spec.reports.calls import Call
from vere_spec.reports.labels import Labels, Quantity, labels_of
from vere_spec.reports.slices import Slice, make_slice, worst_point
from vere_spec.search.falsifier import FEW_INPUTS, affordable
from vere_spec.search.narrowing import narrowed
from vere_spec.search.pairs import Pair
from vere_spec.spec.property import Property
from vere_spec.spec.region import Region
from vere_spec.spec.rules.syntax import is_rule_file
from vere_spec.spec.sampling import sample_regions
from vere_spec.suites.jobs import METRICS, BatchResult, Row

MAX_PICTURED = 4
"""How many of a call's properties, or of a suite's rows, get pictures."""
SAMPLES = 20_000


@dataclass(frozen=True)
class Picture:
    png: bytes
    title: str
    caption: str
    wide: bool = False


@dataclass
class Section:
    title: str
    pictures: list[Picture] = field(default_factory=list)
    failure: str = ""


def sections(call: Call, result: Any) -> list[Section]:
    if isinstance(result, BatchResult):
        rows = sorted(filter(_has_pictures, result.rows), key=_worst_first)
        return [
            _section(f"{row.onnx}, {row.vnnlib}", partial(_row_pictures, call, row, result.folder))
            for row in rows[:MAX_PICTURED]
        ]
    model, output = call.arguments.get("model") or call.arguments["original"], _repaired(call, result)
    if call.name == "backdoor":
        return [_section("", partial(_backdoor_pictures, call, model, output))]
    facts = json_value(result)
    given, shown = call.paths("properties"), _violations(facts) or [p for p in facts["properties"] if not p["kept"]]
    named = dict.fromkeys((Path(found["path"]), found["name"]) for found in shown) or [(path, "") for path in given]
    pictures = partial(_pictures, call, facts, model, output, given)
    return [
        _section(f"{name} in " * bool(name) + path.name, partial(pictures, path, name))
        for path, name in list(named)[:MAX_PICTURED]
    ]


def _repaired(call: Call, result: Any) -> PathLike | None:
    """A module's copy is exported again, since no ONNX file of it need have been written."""
    if getattr(result, "module", None) is not None:
        return call.arguments["model"].export.of_copy(result.module).stored
    return call.arguments.get("repaired") or getattr(result, "output", None)


def _section(title: str, pictures: Callable[[], Iterator[Picture]]) -> Section:
    section = Section(title)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            section.pictures.extend(pictures())
    except Exception as error:
        section.failure = f"A picture could not be drawn: {error}"
    return section


def _titles(compares: bool) -> tuple[str, ...]:
    return ("before", "after") if compares else ("",)


def _violations(facts: dict[str, Any]) -> list[dict[str, Any]]:
    """The violated properties of the repaired model, followed by those of the original."""
    return [found for found in (*facts["properties"], *facts.get("before", ())) if found["counterexample"]]


def _has_pictures(row: Row) -> bool:
    return bool(row.result and _violations(row.result))


def _worst_first(row: Row) -> tuple[bool, float]:
    return bool(row.repaired), row.metrics[METRICS.index("agreement")] or 0


def _row_pictures(call: Call, row: Row, folder: Path) -> Iterator[Picture]:
    assert row.result
    model, properties = call.row_inputs(row)
    first = _violations(row.result)[0]
    name = Path(first["path"]).name.removesuffix(".gz")
    named = (path for path in (*properties, *call.paths("keep")) if path.name.removesuffix(".gz") == name)
    output = folder / row.repaired if row.repaired else None
    return _pictures(call, row.result, model, output, properties, next(named, properties[0]), first.get("name", ""))


def _pictures(
    call: Call,
    facts: dict[str, Any],
    model: PathLike,
    output: PathLike | None,
    given: Sequence[Path],
    path: Path,
    rule: str,
) -> Iterator[Picture]:
    """`facts` is the result as `--json` has it. `given` are the properties to which a guessed domain was fitted."""
    loaded, read = load(model, [path])
    old, (prop,) = narrowed(loaded, [next((prop for prop in read if prop.name == rule), read[0])])
    models = [old, Model.load(output, old.runtime.input_shape)] if output else [old]
    models = [each.part(each.runtime.names_like(old.runtime)) for each in models]
    rng = np.random.default_rng(call.arguments["seed"])
    labels = Labels.of(prop.rule.names) if prop.rule else labels_of(model)
    labels = replace(labels, rule=_rule(call.arguments.get("decision"), labels, facts), threshold=old.sign_threshold)
    box = call.arguments.get("domain") or labels.domain
    frame = make_domain(old, (), box, None, Columns(), 0, 0) if box else None
    if prop.relation:
        yield from _pair_pictures(models, prop, facts, labels, rng)
    else:
        yield from _property_pictures(
            models, prop, facts, labels, frame.regions if isinstance(frame, Boxes) else (), rng
        )
    if output:
        yield _change_picture(old, models[1], _measured_domain(call, old, given), labels, rng)


def _pair_pictures(
    models: list[Model], prop: Property, facts: dict[str, Any], labels: Labels, rng: np.random.Generator
) -> Iterator[Picture]:
    """Both runs as one model, whose last inputs are those that the second run has of its own."""
    assert prop.relation
    varied, pairs = prop.relation.varied, [Pair.of(model, prop) for model in models]

    def joined(result: dict[str, Any]) -> dict[str, Any]:
        if result.get("name") != prop.name or not (found := result["counterexample"]) or not found["second"]:
            return {"counterexample": None}
        return {"counterexample": {"x": found["x"] + [found["second"]["x"][index] for index in varied]}}

    facts = {part: list(map(joined, facts.get(part, ()))) for part in ("properties", "before")}
    second = (Quantity(f"{labels.input(index).name}, second run") for index in varied)
    return _property_pictures(
        [pair.model for pair in pairs], pairs[0].prop, facts, Labels((*labels.inputs, *second)), (), rng
    )


def _property_pictures(
    models: list[Model],
    prop: Property,
    facts: dict[str, Any],
    labels: Labels,
    frame: Sequence[Region],
    rng: np.random.Generator,
) -> Iterator[Picture]:
    old, titles = models[0], _titles(len(models) > 1)
    subject = models[-1] if _witness(models[-1], prop, facts["properties"]) else old
    witness = _witness(subject, prop, _violations(facts))
    centre = worst_point(subject, prop, witness, rng)
    plane = make_slice(models, prop, centre, subject, frame)
    yield _slice_picture(plane, titles, labels, "repaired" if subject is not old else "original" * (len(models) > 1))

    x = sample_regions(prop.regions, affordable(old.function, SAMPLES // min(4, len(prop.regions)), least=200), rng)
    margins = [prop.margin(x, model(x)) for model in models]
    yield _margin_picture(margins, titles, "random points of the region", "violating", centre.margin)


def _columns(call: Call) -> Columns:
    return as_columns(call.arguments["label_column"], call.arguments["skip_column"])


def _measured_domain(call: Call, model: Model, given: Sequence[Path]) -> Domain:
    """The domain on which the result's metrics were measured."""
    box, data, shown = call.arguments["domain"], call.arguments["data"], 0 if call.name == "check" else DATA_SHOWN
    paths = [path for path in as_paths(given, call.paths("keep")) if is_rule_file(path) or not (box or data)]
    properties, kept = given_and_kept(load(model.stored, paths)[1] if paths else [], given)
    return make_domain(model, properties, box, data, _columns(call), call.arguments["seed"], shown, kept)


def _witness(model: Model, prop: Property, results: Sequence[dict[str, Any]]) -> list[float] | None:
    """The first counterexample in `results` at which this model violates this property."""
    for x in (np.array(found["counterexample"]["x"]) for found in results if found["counterexample"]):
        if prop.is_witness(x.astype(model.runtime.input_type), model.runtime.replay(x[None])):
            return x.tolist()
    return None


def _rule(stated: Any, labels: Labels, facts: dict[str, Any]) -> Rule | None:
    """The decision rule to draw: the user's, else that of a known model, else that of the reported agreement."""
    if stated or labels.rule:
        return None if stated == "none" else stated or labels.rule
    agreements = (facts.get("drift") or {}).get("agreements", ())
    return next((each["rule"] for each in agreements if each["overall"]["percent"] == facts["agreement"]), None)


def _slice_picture(plane: Slice, titles: Sequence[str], labels: Labels, whose: str) -> Picture:
    centre, model = plane.centre, f"the {whose} model" if whose else "the model"
    point = "the worst counterexample" if centre.violates else "the point nearest to violating"
    caption = f"Through {point} that was found for {model}, where the margin is {centre.margin:.3g}."
    fixed = [(labels.input(i), value) for i, value in enumerate(centre.x) if i not in plane.axes]
    if len(fixed) > 8:
        caption += f" The other {len(fixed):,} inputs keep that point's values."
    elif fixed:
        values = (f"{each.name} {float(each.physical(value)):.6g} {each.unit}".strip() for each, value in fixed)
        caption += f" Held fixed: {', '.join(values)}."
    if labels.rule and len(plane.axes) == 2:
        shown = {"argmin": "which is the lowest output", "argmax": "which is the highest output"}
        caption += f" Colours show {shown.get(labels.rule, f'on which side of {labels.threshold:g} the output is')}."
    wide = len(titles) > 1
    png = drawing.render(drawing.draw_slice, plane, titles, labels, size=drawing.WIDE if wide else drawing.HALF)
    return Picture(png, "A slice", caption, wide)


def _margin_picture(
    margins: list[np.ndarray], titles: Sequence[str], points: str, bad: str, worst: float | None = None
) -> Picture:
    counts = " and ".join(f"{int((each <= 0).sum()):,} {title}" for each, title in zip(margins, titles, strict=True))
    caption = f"At {len(margins[0]):,} {points}. At or under zero, and so {bad}: {counts.strip()}."
    return Picture(drawing.render(drawing.draw_margins, margins, titles, bad, worst), "The margin", caption)


def _change_picture(old: Model, new: Model, domain: Domain, labels: Labels, rng: np.random.Generator) -> Picture:
    count = affordable(old.function, SAMPLES, least=200)
    x = np.concatenate([part.x for part in domain.held_out(count, rng)])[:count]
    before, after, where = old(x), new(x), f"points, drawn from {domain.description}"
    mappable = 2 <= x.shape[1] <= FEW_INPUTS
    if labels.rule:
        was, now = (decide(y, labels.rule, labels.threshold) for y in (before, after))
        if not mappable:
            return _transition_picture(was, now, labels, where)
        change = was != now
        title, caption = "Changed decisions", f"{int(change.sum()):,} of {len(x):,} {where}."
    else:
        change = np.abs(after - before).max(axis=1)
        title, caption = "Changed outputs", f"At {len(x):,} {where}."
    if mappable:
        return Picture(drawing.render(drawing.draw_changed_points, x, change, labels), title, caption)
    return Picture(drawing.render(drawing.draw_output_changes, change), title, caption)


def _transition_picture(before: np.ndarray, after: np.ndarray, labels: Labels, points: str) -> Picture:
    png = drawing.render(drawing.draw_transitions, before, after, labels)
    return Picture(png, "Changed decisions", f"{int((before != after).sum()):,} of {len(before):,} {points}.")


def _backdoor_pictures(call: Call, model: PathLike, output: PathLike | None) -> Iterator[Picture]:
    """The margin is the true class's lead over the best of the others."""
    runtimes = [Model.load(path).runtime for path in (model, output) if path]
    titles = _titles(bool(output))
    for name, kind in (("poisoned", "triggered"), ("clean", "clean")):
        data = read_data(call.paths(f"test_{name}", name)[0], runtimes[0].inputs, _columns(call))
        assert data.y is not None
        chosen = np.random.default_rng(call.arguments["seed"]).permutation(len(data.x))[: SAMPLES // 10]
        truth = class_labels(Path(model), data.y, runtimes[0].outputs)[chosen]
        outputs = [runtime(data.x[chosen]).astype(float) for runtime in runtimes]
        points = f"{kind} samples" + ("" if call.paths(f"test_{name}") else ", including some that the repair saw")
        yield _margin_picture([label_margins(y, truth) for y in outputs], titles, points, "misclassified")
        if output:
            yield _transition_picture(outputs[0].argmax(axis=1), outputs[1].argmax(axis=1), Labels(), points)
