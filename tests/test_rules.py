"""Rule files: what they mean, their errors, and their way through each command."""

import csv
import itertools
import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from commands import command, write_table
from models import Graph, random_layers, run, save_dense
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vere_spec
from vere_spec import InputError
from vere_spec.api.behaviour import make_domain
from vere_spec.api.inputs import load
from vere_spec.files.columns import Columns
from vere_spec.spec.sampling import sample_regions
from vere_spec.suites import cluster
from vere_spec.suites.sources import Sources
from vere_spec.testing import assert_holds

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HEAD = (
    "input age in 0..6 whole\ninput `heart rate` in -2..2 whole\none of red, green, blue\noutputs home, ward, urgent\n"
)
GRID = np.array([[a, h, *flags] for a in range(7) for h in range(-2, 3) for flags in np.eye(3)])
CLASSES = ("home", "ward", "urgent")


def rules(text, name="r.rules"):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def verdicts(text, model="m.onnx", **options):
    return [found.verdict for found in vere_spec.verify(model, rules(text), threads=1, **options).properties]


def linear(weight, bias, last=None, name="m.onnx"):
    return save_dense(Path(name), [(weight, bias)], last=last)


@pytest.fixture
def clinic():
    """The model m.onnx for `HEAD`, and its outputs on `GRID`, on which it takes each decision."""
    layers = random_layers(np.random.default_rng(3), 5, 8, 3)
    layers[1][1][:] -= run(save_dense(Path("m.onnx"), layers), GRID).mean(axis=0)
    y = run(save_dense(Path("m.onnx"), layers), GRID)
    assert len(set(y.argmax(axis=1))) == 3
    return y.astype(float)


@pytest.fixture
def table(clinic):
    """rows.csv, labelled by the model, with ids in front and an unrelated flag at the end."""
    rows = [(f"p{i}", *x, CLASSES[y.argmax()], i % 2) for i, (x, y) in enumerate(zip(GRID, clinic, strict=True))]
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "age", "heart rate", "red", "green", "blue", "sent to", "insured"), *rows])
    return 'inputs from "rows.csv" except id, insured, `sent to`\none of red, green, blue\noutputs home, ward, urgent\n'


def random_condition(rng, y, depth, with_outputs):
    """Its text, and where on `GRID` it is true."""
    age, rate, decision, limit = GRID[:, 0], GRID[:, 1], y.argmax(axis=1), rng.randint(0, 5)
    if depth:
        (a, x), (b, z) = (random_condition(rng, y, rng.randrange(depth), with_outputs) for _ in range(2))
        return rng.choice([(f"({a}) and ({b})", x & z), (f"({a}) or ({b})", x | z), (f"not ({a})", ~x)])
    first, second = rng.sample(range(3), 2)
    on_inputs = [
        (f"age < {limit}.5", age < limit + 0.5),
        (f"1 <= age < {limit + 2}", (age >= 1) & (age < limit + 2)),
        (f"age == {limit}", age == limit),
        (f"age != {limit}", age != limit),
        ("`heart rate` in -1..1", abs(rate) <= 1),
        (f"age not in 2..{limit + 2}", (age < 2) | (age > limit + 2)),
        (f"2 * age - (`heart rate` + 1) / 3 > {limit}", 6 * age - rate - 1 > 3 * limit),
        (f"age + -`heart rate` = {limit}", age - rate == limit),
        (("red", "green", "blue")[first], GRID[:, 2 + first] == 1),
        ("not red and age > 2 or blue", (GRID[:, 2] == 0) & (age > 2) | (GRID[:, 4] == 1)),
    ]
    on_outputs = [
        (f"decision {rng.choice(['is', '=='])} {CLASSES[first]}", decision == first),
        (f"decision != {CLASSES[first]}", decision != first),
        (f"decision is not {CLASSES[first]} or {CLASSES[second]}", decision == 3 - first - second),
        (f"decision is {CLASSES[first]} or {CLASSES[second]} or age > 4", (decision != 3 - first - second) | (age > 4)),
        (f"urgent - 0.5 * ward <= {limit} * age + 0.1", y[:, 2] - 0.5 * y[:, 1] <= limit * age + 0.1),
    ]
    return rng.choice(on_outputs + on_inputs[:3] * (rng.random() < 0.3) if with_outputs else on_inputs)


def test_random_rules_and_their_exports_have_the_verdicts_that_enumeration_gives(clinic):
    rng, seen = random.Random(0), []
    for _ in range(60):
        (premise, applies), (claim, is_met) = (random_condition(rng, clinic, 2, side) for side in (False, True))
        path, bad = rules(f"{HEAD}rule r: if {premise}\n  then {claim}"), applies & ~is_met
        try:
            result = vere_spec.verify("m.onnx", path, attack=rng.random() < 0.5, threads=1)
        except InputError as error:
            assert "says nothing of the outputs" in str(error) or not bad.any(), path.read_text()
            assert "No input meets" not in str(error) or not applies.any(), path.read_text()
            continue
        assert result.verdict == ("violated" if bad.any() else "holds"), path.read_text()
        assert not bad.any() or result.counterexample.x in GRID[bad].tolist()
        (exported,) = vere_spec.export(path, "m.onnx", "out").rules
        assert vere_spec.verify("m.onnx", exported.files, threads=1).verdict == result.verdict, path.read_text()
        seen.append(result.verdict)
    assert min(seen.count("holds"), seen.count("violated")) >= 5


def test_a_tie_goes_to_the_first_output():
    linear([[0], [0], [0]], [1, 1, 0])
    text = "input x in 0..1\noutputs a, b, c\nrule first: decision is not a\nrule second: decision is b\n"
    assert verdicts(text + "rule third: decision is not c") == ["violated", "violated", "holds"]
    assert verdicts(text + "rule tied: decision is not b")[2] != "violated"
    assert verdicts(text + "decision lowest") == ["holds", "violated"]


@pytest.mark.parametrize("last", [None, "Sigmoid"])
def test_one_output_decides_by_its_sign_also_behind_a_sigmoid(last):
    linear([[1]], [-2], last)
    claims = ["x < 1.9 then decision is negative", "x > 2.1 then decision is 1", "x >= 2 then decision is positive"]
    text = "input x in 0..4\n" + "".join(f"rule r{i}: if {claim}\n" for i, claim in enumerate(claims))
    assert verdicts(text) == ["holds", "holds", "violated"]


def save_picked(head, last, name="m.onnx"):
    """Its one output is made from the first of two probabilities, which is a half where `a + 4 * s` is 2."""
    g = Graph([1, 2])
    both = g(head, g("Gemm", "x", np.array([[1.0, 0], [4, 0]]), np.array([-2.0, 0])))
    first = g("Gather", both, np.array([0]), axis=1)
    if last:
        g(last[0], first, *map(np.array, last[1:]))
    return g.save(Path(name))


@pytest.mark.parametrize(("head", "last"), [("Sigmoid", ()), ("Softmax", ()), ("Sigmoid", ("Clip", 0.01, 0.99))])
def test_a_probability_that_is_picked_out_decides_at_a_half_also_behind_a_guard(head, last):
    save_picked(head, last)
    text = "input a, s in 0..1\nrule low: if a < 0.5 then decision is negative\n"
    assert verdicts(text + "rule fair: decision ignores s\nrule always: decision is positive") == ["violated"] * 3
    assert verdicts(text + "rule some: if s < 0.2 then decision is negative")[1] == "holds"
    assert vere_spec.repair("m.onnx", rules(text), method="guard", output="guarded.onnx").exit_code == 0
    assert verdicts(text, "guarded.onnx") == ["holds"]


@pytest.mark.parametrize(("head", "last"), [("Sigmoid", ("Mul", 100.0)), ("LogSoftmax", ()), ("Exp", ())])
def test_any_other_output_that_never_changes_sign_has_no_decision(head, last):
    save_picked(head, last)
    linear([[1, 4]], [-2], name="logit.onnx")
    for model, claim in (("m.onnx", "decision ignores s"), ("logit.onnx", 'decision matches "m.onnx"')):
        with pytest.raises(InputError, match="not known where its decision changes"):
            verdicts(f"input a, s in 0..1\nrule r: {claim}", model)
    assert verdicts("input a, s in 0..1\nrule r: Y_0 < 101") == ["holds"]


@pytest.mark.parametrize(
    ("ports", "classes", "what"), [("ba", "xy", "input 'a'"), ("ab", "wx", "class 'x'"), ("cd", "xy", None)]
)
def test_models_that_name_things_in_different_orders_are_not_matched(ports, classes, what):
    for name, (inputs, labels) in {"m.onnx": ("ab", "xy"), "old.onnx": (ports, classes)}.items():
        model = make_pipeline(make_column_transformer(("passthrough", [0, 1])), LogisticRegression())
        types = [(each, FloatTensorType([None, 1])) for each in inputs]
        onnx.save(to_onnx(model.fit(np.eye(2), list(labels)), initial_types=types), name)
    text = 'input a, b in 0..1\nrule r: outputs match "old.onnx" within 0.1'
    if what:
        with pytest.raises(InputError, match=f"have the {what} at different places"):
            verdicts(text)
    else:
        assert verdicts(text) == ["holds"]


def test_a_decision_behind_a_softmax_and_exact_strict_bounds():
    linear([[1], [0], [-1]], [0, 0.5, 0], "Softmax")
    text = "input x in -9..9\nrule a: if x > 0.6 then decision is 0\nrule b: if x > 0.4 then decision is 0"
    assert verdicts(text) == ["holds", "violated"]
    linear([[1]], [0], "Relu")
    assert verdicts("input x in -1..1\noutput y\nrule closed: y >= 0\nrule open: y > 0") == ["holds", "violated"]


def test_a_ratio_over_a_positive_input_is_multiplied_out():
    linear([[1, -0.5]], [0])
    head = "input debt in 0..9\ninput income in 1..9\n"
    premises = ["debt / income > 0.51", "2 * debt / income in 1.02..8", "1 <= (debt + 1) / income"]
    text = head + "".join(f"rule r{i}: if {each} then decision is positive\n" for i, each in enumerate(premises))
    assert verdicts(text) == ["holds", "holds", "violated"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule a: if agee > 3 then home > 0", r":5:12: 'agee' is no input or output. Did you mean age\?"),
        ("rule a: if heart rate > 3 then home > 0", r":5:18: expected .* found 'rate'.* backticks"),
        ("rule a: if heart > 1 then home > 0", r":5:12: .*Did you mean `heart rate`\?"),
        ("rule a: decision is urgnet", r":5:21: 'urgnet' is no decision. Did you mean urgent\?"),
        ("rule a: decision is home or red", r":5:29: .*write \(red\)"),
        ("rule a: desicion is home", r":5:18: .*Did you mean 'decision'\?"),
        ("rule a: decision ignroes age", r":5:18: .*Did you mean 'ignores'\?"),
        ("rule a: if age > 3 decision is home", r":5:20: expected .*'then'"),
        ("rule a: home <  # what?\n\nrule b: home < 1", r":5:15: expected .* but the line ends"),
        ("rule a: home < 1\nrul b: home < 1", r":6:1: no statement starts with 'rul'. Did you mean 'rule'\?"),
        ("rule a: home < 50,000", r":5:18: .*no commas"),
        ("rule a: home < 1e999", r":5:16: .*outside the range"),
        ("rule a: home * age < 1", r":5:9: .*non-linear"),
        ("rule a: home / age < 1", r":5:16: to divide by age, its range must lie above 0"),
        ("rule a: if age then home < 1", r":5:12: 'age' is no condition"),
        ("rule a: if age > 6 then home < 1", r":5:12: .*No input meets the condition of the rule 'a'"),
        ("rule a: if red and blue then home < 1", r":5:\d+: .*No input meets"),
        ("rule a: if age in 5..1 then home < 1", r":5:19: the range 5..1 is empty"),
        ("rule a: age < 3", r":5:9: this says nothing of the outputs"),
        ("rule a: decision is home or ward or urgent", r":5:9: this is true whatever"),
        ("rule a: home < 1\nrule a: home < 2", r":6:1: line 5 has a rule named 'a'"),
        ("rule a: if age == 3 then decision ignores age", r":5:43: age has only one value"),
        ("rule a: if home > 0 then decision ignores age", r":5:12: .*only speak of inputs"),
        ("rule a: urgent rises with red", r":5:27: list all the flags"),
        ("rule a: decision rises with age", r":5:9: only an output can rise"),
        ("input aeg in 1..2\nrule a: home < 1", r":5:7: 'aeg' would be input 6.*Did you mean age\?"),
        ("decision sign\nrule a: home < 1", r":5:1: this needs one output"),
        ("outputs a, b, c\nrule a: a < 1", r":5:1: line 4 has said this"),
        ('rule a: decision is steady within 1 of "no.npz"', r":5:1: no.npz: no such file"),
        (f"rule a: {'not ' * 5000} home < 1", r":5:\d+: this is nested too deeply"),
        ("", "has no rule"),
    ],
    ids=lambda value: value[:40],
)
def test_an_error_gives_the_line_and_the_nearest_name(clinic, text, message):
    with pytest.raises(InputError, match=rf"^r\.rules.*{message}"):
        verdicts(HEAD + text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("id, ", "", "6 columns for inputs.*after `except`"),
        ("id, insured", "id, insurde", r"has no column 'insurde'. Did you mean insured\?"),
        ("id, insured", "age, insured", r"rows.csv:2: column 1 \('id'\) holds 'p0'.*list 'id' after `except`"),
        ("green, blue", "green", "exactly one of these"),
        ("ward, urgent", "ward", "names 2 outputs"),
    ],
)
def test_a_table_that_does_not_fit_is_an_error(table, old, new, message):
    with pytest.raises(InputError, match=message):
        verdicts(table.replace(old, new) + "rule a: home < 1")


def test_files_as_people_save_them_read_the_same(table):
    text = table + "rule a: if age >= 2 and `heart rate` <= -1 then urgent - home <= 0.5\n"
    (clean,) = load("m.onnx", [rules(text)])[1]
    rows = Path("rows.csv").read_text().replace(",", ";").replace(".", ",").replace("heart rate", "Heart_Rate")
    Path("rows.csv").write_bytes(f"\ufeffPatients\n\n{rows}\n;;;\n".replace("\n", "\r\n").encode())
    for old, new in {
        '"rows.csv"': "\u201c.\\rows.csv\u201d",
        "<= -": "\u2264\u00a0\u2212",
        "and": "AND",
        "\n": " \r\n\t",
    }.items():
        text = text.replace(old, new)
    (saved,) = load("m.onnx", [rules("\ufeff" + text, "R.RULES")])[1]
    for read in (clean, saved):
        (region,) = read.regions
        assert (region.lower.tolist(), region.upper.tolist()) == ([2, -2, 0, 0, 0], [6, -1, 1, 1, 1])
        assert (region.condition.on_outputs.tolist(), region.condition.offset.tolist()) == ([[1, 0, -1]], [0.5])


@pytest.mark.parametrize("cells", ['"1,200.5";"2,000"', "1.200,5;2.000", "1\u00a0200,5;2\u00a0000"])
def test_grouped_thousands_and_a_row_of_totals_do_not_change_the_ranges(cells):
    linear([[1, 1]], [0])
    Path("rows.csv").write_text(f"id;a;b\nann;{cells}\nbob;7;8\nTotal;1207;2008\n", encoding="utf-8")
    (prop,) = load("m.onnx", [rules('inputs from "rows.csv" except id\nrule a: Y_0 < 1')])[1]
    assert (prop.regions[0].upper.tolist(), prop.regions[0].whole.tolist()) == ([1200.5, 2000], [1])


def test_columns_that_are_headed_by_index_bind_by_it():
    linear([[1, 0]], [0])
    Path("rows.csv").write_text("X_1,X_0\n5,0\n9,1\n")
    assert verdicts('inputs from "rows.csv"\nrule a: Y_0 < 2') == ["holds"]


def test_a_stated_range_takes_the_place_of_the_rows_own(table):
    (prop,) = load("m.onnx", [rules(table + "input age in 2..9\ninput `heart rate` real\nrule a: home < 1")])[1]
    (region,) = prop.regions
    assert (region.lower[0], region.upper[0], region.whole.tolist()) == (2, 9, [0, 2, 3, 4])


@pytest.mark.parametrize("head", [True, False], ids=["guessed", "rows"])
def test_every_sampler_keeps_to_whole_values_and_one_hot_groups(table, head):
    model, read = load("m.onnx", [rules((HEAD if head else table) + "rule a: if not red then home < 1")])
    rng, domain = np.random.default_rng(0), make_domain(model, read, None, None, Columns(), 0, 0.5)
    parts = [*domain.for_repair(2000, rng), *domain.held_out(2000, rng)]
    parts += make_domain(model, (), "r.rules", None, Columns(), 0, 0).for_repair(500, rng)
    parts += [] if head else [domain.around_all(500, rng), domain.near_held_out(np.arange(5), 500, rng)]
    inside = sample_regions(read[0].regions, 500, rng)
    x = np.concatenate([inside, *(part.x for part in parts)])
    assert not (x % 1).any() and (np.sort(x[:, 2:]) == [0, 0, 1]).all() and not inside[:, 2].any()
    assert (x.min(axis=0) >= GRID.min(axis=0)).all() and (x.max(axis=0) <= GRID.max(axis=0)).all()


def test_the_table_is_the_data_and_the_column_that_the_model_predicts_its_labels(table):
    path = rules(table + "rule a: decision is home or ward or urgent > -99")
    other = rules(HEAD + "rule a: home < 99", "other.rules")
    result = vere_spec.check("m.onnx", "m.onnx", other, path, keep=[rules(HEAD + "rule k: ward < 99", "k.rules")])
    assert [(found.name, found.kept) for found in result.properties] == [("a", False), ("a", False), ("k", True)]
    assert (result.status, result.drift.decision_from) == ("passed", "the rule file")
    assert (result.drift.accuracy_before.percent, result.drift.accuracy_before.samples) == (100, len(GRID))
    assert {figure.name for figure in result.drift.figures if figure.index is not None} <= set(CLASSES)
    with pytest.raises(InputError, match=r"would overwrite the input rows\.csv"):
        vere_spec.repair("m.onnx", path, output="rows.csv")


@pytest.mark.parametrize("zipmap", [True, False])
def test_names_bind_to_a_models_own_inputs_and_classes(zipmap):
    x = np.random.default_rng(0).uniform(0, 1, (300, 2)).round(3)
    labels = np.array(["low", "mid", "high"])[np.digitize(x[:, 0], [0.33, 0.66])]
    model = make_pipeline(make_column_transformer((StandardScaler(), [0, 1])), LogisticRegression()).fit(x, labels)
    ports = [("blood_sugar", FloatTensorType([None, 1])), ("age", FloatTensorType([None, 1]))]
    onnx.save(to_onnx(model, initial_types=ports, options={"zipmap": zipmap}), "m.onnx")
    rows = (f"{age},n{i},{label},{sugar}\n" for i, ((sugar, age), label) in enumerate(zip(x, labels, strict=True)))
    Path("rows.csv").write_text("age,name,risk,blood sugar\n" + "".join(rows))
    claims = "rule a: if `blood sugar` > 0.8 then decision is high\nrule b: if age > 0.8 then decision is high\n"
    for head in ("outputs low, mid, high\n", ""):
        result = vere_spec.verify("m.onnx", rules(f'inputs from "rows.csv" except risk\n{head}{claims}'))
        assert [found.verdict for found in result.properties] == ["holds", "violated"]
        found = result.counterexample
        feed = {
            port: np.float32([[found.inputs[name]]])
            for (port, _), name in zip(ports, ("blood sugar", "age"), strict=True)
        }
        assert onnxruntime.InferenceSession("m.onnx").run(None, feed)[0][0] == found.decision != "high"
    path = rules(f'inputs from "rows.csv" except risk\noutputs low, mid, high\n{claims}')
    assert vere_spec.repair("m.onnx", path, method="guard", output="guarded.onnx", min_agreement=0).exit_code == 0
    assert_holds("guarded.onnx", path)


def test_a_steady_rule_in_which_no_input_can_move_is_an_error(table):
    claim = 'rule r: decision is steady within 0.5 of "rows.csv"'
    with pytest.raises(InputError, match="no whole input can move"):
        verdicts(table + claim)
    assert verdicts(f"{table}input age real\n{claim}") == ["violated"]


def test_each_point_of_a_steady_rule_has_a_verdict_and_check_keeps_the_originals_decisions():
    linear([[1, 0], [0, 1]], [0, 0])
    linear([[0, 1], [1, 0]], [0, 0], name="swapped.onnx")
    np.save("points.npy", [[0.9, 0.1], [0.5, 0.55], [0, 1], [0.9, 0.1]])
    path = rules('inputs in 0..1\nrule robust: decision is steady within 0.1 of "points.npy"')
    (found,) = vere_spec.verify("m.onnx", path).properties
    assert [point.verdict for point in found.points] == ["holds", "violated", "holds", "holds"]
    assert (found.verdict, found.certified.percent, found.points[1].decision) == ("violated", 75, "1")
    assert "certified at 3 of 4 points (75%)" in command("verify", "m.onnx", path).stdout
    assert vere_spec.verify("swapped.onnx", path).properties[0].certified.percent == 75
    assert vere_spec.check("m.onnx", "swapped.onnx", path, min_agreement=0).properties[0].certified.percent == 0

    result = vere_spec.repair("m.onnx", path, min_agreement=0)
    assert (result.status, result.properties[0].certified.percent) == ("repaired", 100)
    corners = np.load("points.npy")[:, None] + list(itertools.product([-0.1, 0.1], repeat=2))
    assert (
        run(result.output, corners.clip(0, 1).reshape(-1, 2)).argmax(axis=1).tolist()
        == np.repeat([0, 1, 1, 0], 4).tolist()
    )
    files = vere_spec.export(path, "m.onnx", "out").rules[0].files
    assert [each.verdict for each in vere_spec.verify("m.onnx", files).properties] == [p.verdict for p in found.points]

    np.save("points.npy", [[0, 255]])
    with pytest.raises(InputError, match=r"x\[0\] has X_1 = 255, too far outside 0..1"):
        vere_spec.verify("m.onnx", path)


THREE = "rule capped: home < 99\nrule `never $home$`: decision is not home\nrule fair: decision ignores red\n"


def test_every_output_has_the_names(table):
    path = rules(table + THREE)
    done = command("verify", "m.onnx", path, "--junit", "j.xml", "--summary", "s.md", "--report", "r.html")
    assert done.exit_code == 1 and "holds     capped in r.rules" in done.stdout
    assert re.search(r"\n +heart rate +(-?\d) +\1\n", done.stdout) and re.search(r" [01] +[01] +<-\n", done.stdout)
    cases = {case.get("name"): case.findtext("failure") for case in ElementTree.parse("j.xml").iter("testcase")}
    assert list(cases) == ["capped", "never $home$", "fair"] and cases["capped"] is None
    assert re.search(r"decision +home", cases["never $home$"]) and "heart rate = " in Path("s.md").read_text()
    page = Path("r.html").read_text()
    assert "<h3>fair in r.rules</h3>" in page and page.count("<img") == 4 and "could not be" not in page
    fair = json.loads(command("verify", "m.onnx", path, "--json").stdout)["properties"][2]
    assert (fair["name"], fair["rule"]) == ("fair", "decision ignores red")
    assert fair["counterexample"]["decision"] != fair["counterexample"]["second"]["decision"]
    with pytest.raises(AssertionError, match=r"violated  fair in r\.rules"):
        assert_holds("m.onnx", path)


def test_falsify_collects_from_each_violated_rule(table):
    assert vere_spec.falsify("m.onnx", rules(table + THREE), "bad.npz", count=8).rules == {"never $home$": 4, "fair": 4}
    found = np.load("bad.npz")
    first, second = (run("m.onnx", found[name]).argmax(axis=1) for name in ("x", "second_x"))
    assert np.where(found["rule"] == "fair", first != second, first == 0).all()
    assert (found["x"][:, :2] == found["second_x"][:, :2]).all()


def test_patch_makes_points_follow_the_rules(clinic):
    x = GRID[clinic.argmax(axis=1) == 0][:2]
    np.save("points.npy", x)
    result = vere_spec.patch("m.onnx", "points.npy", rules(HEAD + "rule a: decision is not home"), output="p.onnx")
    assert result.failed_before == 2 and run("p.onnx", x).argmax(axis=1).all()


def test_a_batch_has_a_case_for_each_rule_and_notices_the_files_that_rules_read(table, tmp_path):
    Path("old.onnx").write_bytes(Path("m.onnx").read_bytes())
    Path("sub").mkdir()
    path = rules(
        table.replace("rows.csv", "../rows.csv") + 'rule a: home < 99\nrule b: outputs match "../old.onnx"',
        "sub/r.rules",
    )
    write_table(tmp_path, "m.onnx sub/r.rules")
    results = [vere_spec.batch("instances.csv", "out", jobs=1) for _ in range(2)]
    assert [(result.verdict, result.resumed) for result in results] == [("holds", 0), ("holds", 1)]
    vere_spec.write_reports(results[1], junit="j.xml")
    assert [case.get("name") for case in ElementTree.parse("j.xml").iter("testcase")] == ["a", "b"]

    copy = cluster._unpack(cluster._pack(path, Sources().read_by(path)), tmp_path / "elsewhere")
    assert vere_spec.verify("m.onnx", copy).verdict == "holds"
    Path("rows.csv").write_text(Path("rows.csv").read_text() + "q,999,0,1,0,0,home,0\nr,-999,0,1,0,0,home,0\n")
    changed = vere_spec.batch("instances.csv", "out", jobs=1)
    assert (changed.resumed, changed.rows[0].message) == (0, "a: violated")


def test_export_writes_two_runs_as_version_2_and_names_what_it_cannot_state():
    linear([[1, 0]], [-0.5])
    linear([[1, 0]], [-0.4], name="old.onnx")
    head = "input a in 0..1\ninput b in 0..3 whole\noutputs y\n"
    claims = [
        "decision ignores a",
        "y ignores b within 0.1",
        "y falls with a",
        "y rises with a",
        'y matches "old.onnx" within 0.2',
    ]
    path = rules(head + "".join(f"rule r{i}: {claim}\n" for i, claim in enumerate(claims)))
    exported = vere_spec.export(path, "m.onnx", "out").rules
    assert [(rule.version, rule.exact) for rule in exported] == [("2.0", True)] * 5
    models = ["m.onnx"] * 4 + ["[('f', 'm.onnx'), ('g', 'old.onnx')]"]
    found = [
        vere_spec.verify(model, rule.files, arithmetic="real").verdict
        for model, rule in zip(models, exported, strict=True)
    ]
    assert found == verdicts(path.read_text()) == ["violated", "holds", "violated", "holds", "holds"]

    done = command(
        "export", rules(head.replace("0..3", "0..5000") + "rule `../wide`: y < 1 / 3"), "m.onnx", "-o", "out"
    )
    assert "relaxed   ../wide: out/___wide.vnnlib" in done.stdout and "cannot keep b whole" in done.stdout
    assert "(assert (>= (* 3.0 Y_0) 1.0))" in Path("out/___wide.vnnlib").read_text()


def test_the_shared_rule_files_have_their_expected_verdicts(shared, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[1] / "benchmarks")
    from rules import judged

    folder = shared / "rules"
    rows = list(csv.DictReader((folder / "expected.csv").read_text().splitlines()))
    for row in rows:
        done = command("verify", folder / row["onnx"], folder / row["rules"], "--json", "--threads", 1, "--shares", 0)
        assert judged(folder, row, json.loads(done.stdout)) == row["expected"], row
    assert len(rows) == 25
