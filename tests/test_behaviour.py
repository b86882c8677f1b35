"""The gate, through `check`, on pairs of models whose differences follow by hand."""

import numpy as np
import pytest
from models import save_dense, save_points
from properties import write_property

import vere_spec
from vere_spec import InputError
from vere_spec.metrics.confidence import needed_for, upper_bound

RNG = np.random.default_rng(0)
LINE = RNG.uniform(0, 1, (4000, 1))


@pytest.fixture
def check(tmp_path):
    """Each model is `slopes * x + offsets`. The property lies away from [0, 1], and holds of both."""

    def run(old, new, bad, last=None, x=None, labels=None, **options):
        models = [
            save_dense(tmp_path / f"{name}.onnx", [(np.array(slopes, float)[:, None], offsets)], last=last)
            for name, (slopes, offsets) in (("old", old), ("new", new))
        ]
        prop = write_property(tmp_path / "p.vnnlib", [1.5], [2], len(old[0]), bad)
        if x is not None:
            options["data"] = save_points(tmp_path / "rows.npz", x, labels)
        elif "domain" not in options:
            options["domain"] = write_property(tmp_path / "d.vnnlib", [0], [1], 0, None)
        result = vere_spec.check(*models, prop, **options)
        assert result.verdict == "holds"
        return result

    return run


def figure(result, kind):
    return next(each for each in result.drift.figures if each.kind == kind)


def three_classes(rare_from):
    """Class 0 below 0.5, class 1 above, and class 2 from `rare_from` on."""
    return [0, 1, 2], [0.5, 0, -rare_from]


NEVER_FIRST = "(>= Y_0 Y_1)"


@pytest.mark.parametrize("x", [None, LINE], ids=["domain", "data"])
def test_a_rare_class_may_not_disappear(check, x):
    result = check(three_classes(0.98), three_classes(1.1), NEVER_FIRST, x=x, decision="argmax")
    assert result.agreement > 97 and (result.status, result.exit_code) == ("missed", 1)
    assert (figure(result, "class").index, figure(result, "class").value) == (2, 0)
    assert "class 2" in result.message and "--min-class-agreement" in result.message
    assert check(three_classes(0.98), three_classes(0.9805), NEVER_FIRST, x=x, decision="argmax").exit_code == 0


def test_a_class_too_rare_for_confidence_fails_only_if_it_is_clearly_lost(check):
    assert check(three_classes(0.9992), three_classes(1.1), NEVER_FIRST, decision="argmax").exit_code == 1
    assert check(three_classes(0.9992), three_classes(0.99925), NEVER_FIRST, decision="argmax").exit_code == 0


def test_a_class_that_no_row_has_is_looked_for_near_the_rows(check):
    x = np.append(np.linspace(0, 0.4, 30), np.linspace(0.6, 1, 30))[:, None]
    old, new = ([0, 1, 2], [0.44, 0, -0.56]), ([0, 1, 2], [0.51, 0, -0.49])
    result = check(old, new, NEVER_FIRST, x=x, decision="argmax", min_agreement=90, min_class_agreement=85)
    assert (result.agreement, result.exit_code) == (100, 1) and "class 1" in result.message


def test_without_evidence_the_worse_of_argmin_and_argmax_counts(check):
    old, new = ([0, 1, 0], [0.5, 0, -1]), ([0, 1, 0], [0.1, 0, -1])
    result = check(old, new, NEVER_FIRST)
    assert result.exit_code == 1 and "argmax" in result.message and "--decision" in result.message
    assert result.agreement == pytest.approx(60, abs=1) and result.drift.best.overall.percent == 100
    assert check(old, new, NEVER_FIRST, decision="argmin").exit_code == 0


def test_labels_tell_the_decision(check):
    old, new = ([0, 1, -1], [0.5, 0, 0.8]), ([0, 1, -1], [0.5, 0, 0.8001])
    scores = LINE * old[0] + old[1]
    for rule, first in (("argmin", 0), ("argmax", 0), ("argmax", 10)):
        drift = check(old, new, NEVER_FIRST, x=LINE, labels=first + getattr(scores, rule)(axis=1)).drift
        assert ([a.rule for a in drift.agreements], drift.decision_from) == ([rule], "the labels")
        assert drift.accuracy_before.percent == pytest.approx(100, abs=0.1)
    random = check(old, new, NEVER_FIRST, x=LINE, labels=RNG.integers(3, size=len(LINE))).drift
    assert len(random.agreements) == 2


@pytest.mark.parametrize(
    ("outputs", "last", "bad", "rules", "values"),
    [
        (2, None, "(>= Y_0 Y_1)", ["argmin", "argmax"], False),
        (2, None, "(>= Y_0 9)", [], True),
        (2, None, "(or (>= Y_0 9) (>= Y_0 Y_1))", ["argmin", "argmax"], True),
        (2, "Softmax", "(>= Y_0 0.9)", ["argmax"], False),
        (1, None, "(>= Y_0 9)", [], True),
        (1, None, "(<= Y_0 0)", ["sign"], True),
        (1, "Sigmoid", "(<= Y_0 0.5)", ["sign"], False),
        (1, "Sigmoid", "(<= Y_0 0.1)", ["sign"], True),
    ],
)
def test_every_plausible_reading_is_protected(check, outputs, last, bad, rules, values):
    model = [0, 1][-outputs:], [0, 0.5][-outputs:]
    result = check(model, model, bad, last)
    assert [agreement.rule for agreement in result.drift.agreements] == rules
    assert (figure(result, "deviation").limit < np.inf) == values


@pytest.mark.parametrize(("last", "bad"), [(None, "(<= Y_0 0)"), ("Sigmoid", "(<= Y_0 0.5)")])
def test_one_output_decides_by_its_side(check, last, bad):
    result = check(([1], [-0.5]), ([1], [-0.7]), bad, last, x=LINE, labels=LINE[:, 0] > 0.5)
    assert result.exit_code == 1 and result.agreement == pytest.approx(80, abs=2)
    assert result.drift.accuracy_after.percent == pytest.approx(80, abs=2)
    assert check(([1], [-0.5]), ([3], [-1.5]), bad, last, decision="sign").exit_code == 0


def test_a_decision_must_fit_the_outputs(check):
    with pytest.raises(InputError, match="sign needs one output"):
        check(three_classes(1), three_classes(1), NEVER_FIRST, decision="sign")


def test_each_output_deviates_over_its_own_spread(check):
    result = check(([1000, 1], [0, 5000]), ([1000, 1], [0, 5000.1]), "(<= Y_1 0)")
    assert result.drift.deviation == pytest.approx(0.1 * 12**0.5, rel=0.02)
    assert result.exit_code == 1 and "Y_1" in result.message


def test_accuracy_has_a_limit_of_its_own(check):
    old, new, labels = ([0, 1], [0.5, 0]), ([0, 1], [0.54, 0]), LINE[:, 0] > 0.5
    assert check(old, new, NEVER_FIRST, x=LINE).exit_code == 0
    assert "--max-accuracy-loss" in check(old, new, NEVER_FIRST, x=LINE, labels=labels).message
    assert check(old, new, NEVER_FIRST, x=LINE, labels=labels, max_accuracy_loss=5).exit_code == 0


@pytest.mark.parametrize("copies", [1, 100])
def test_a_handful_of_rows_shows_nothing(check, copies):
    x = np.tile([[0.0], [0.1], [0.2], [0.8], [0.9], [1.0]], (copies, 1))
    result = check(([0, 1], [0.5, 0]), ([0, 1], [0.7, 0]), NEVER_FIRST, x=x)
    assert (result.agreement, result.exit_code) == (100, 1) and "6 distinct rows" in result.message
    assert "At least 25" in result.message


def test_points_near_few_rows_show_what_the_rows_miss(check):
    x = np.concatenate([np.linspace(0, 0.3, 15), np.linspace(0.7, 1, 15)])[:, None]
    result = check(([0, 1], [0.5, 0]), ([0, 1], [0.69, 0]), NEVER_FIRST, x=x)
    assert (result.agreement, result.exit_code) == (100, 1) and "rows would tell" in result.message
    assert check(([0, 1], [0.5, 0]), ([0, 1], [0.501, 0]), NEVER_FIRST, x=x).exit_code == 0


def test_limits_can_be_loosened_and_turned_off(check):
    old, new = three_classes(0.98), three_classes(1.1)
    assert check(old, new, NEVER_FIRST, decision="argmax", min_class_agreement=0).exit_code == 0
    assert check(old, ([0, 1, 0], [-9, 0, -9]), NEVER_FIRST, x=LINE[:3], labels=[0] * 3, min_agreement=0).exit_code == 0
    values = ([1], [0]), ([1], [1]), "(>= Y_0 9)"
    assert check(*values, min_agreement=0).exit_code == 1
    assert check(*values, x=LINE[:3], min_agreement=0, max_deviation=np.inf).exit_code == 0


def test_a_guess_is_called_one_and_is_stricter(check):
    old = [0, 1], [0, 0]
    result = check(old, ([0, 1], [0.001, 0]), NEVER_FIRST, domain=None)
    assert result.exit_code == 0 and result.drift.guessed and "guess" in result.message
    assert figure(result, "agreement").limit > 95
    refused = check(old, ([0, 1], [0.5, 0]), NEVER_FIRST, domain=None)
    assert refused.exit_code == 1 and "guess" in refused.message and "--data" in refused.message


def test_the_bound_covers_the_true_share_as_often_as_it_says():
    rng = np.random.default_rng(0)
    independent = [upper_bound(rng.random(200) < 0.05) >= 0.05 for _ in range(1000)]
    rows = np.arange(60).repeat(50)
    clustered = [upper_bound((rng.random(60) < 0.1)[rows], rows) >= 0.1 for _ in range(1000)]
    assert 0.93 < np.mean(independent) < 0.99 and 0.93 < np.mean(clustered) < 0.999
    count = needed_for(0.05)
    assert upper_bound(np.zeros(count, bool)) <= 0.05 < upper_bound(np.zeros(count - 1, bool))


def test_a_logit_with_a_margin_keeps_its_sign_too(check):
    result = check(([1], [-0.99]), ([1], [-1.005]), "(<= Y_0 -0.5)", x=LINE)
    assert result.drift.deviation < 0.06 and result.exit_code == 1 and "class 1" in result.message


def test_real_labels_protect_the_values_even_if_one_is_badly_predicted(check):
    labels = np.column_stack([RNG.normal(size=len(LINE)), LINE])
    result = check(([0.1, 1], [0, 0]), ([0.1, 1], [5, 5]), NEVER_FIRST, x=LINE, labels=labels)
    assert result.exit_code == 1 and "deviation" in result.message


def test_rows_in_other_units_are_no_evidence(check):
    old, new = ([0, 1], [0.5, 0]), ([0, 1], [0.9, 0])
    assert "one answer" in check(old, new, NEVER_FIRST, x=100 + LINE).message
    labels = np.arange(len(LINE)) % 10 == 0
    assert "units" in check(old, new, NEVER_FIRST, x=10 * LINE, labels=labels, decision="argmax").message


def test_an_option_that_cannot_apply_is_an_error(check, tmp_path):
    model = [0, 1], [0.5, 0]
    with pytest.raises(InputError, match="class labels"):
        check(model, model, NEVER_FIRST, max_accuracy_loss=1)
    np.savetxt(tmp_path / "rows.csv", LINE, header="age", comments="")
    with pytest.raises(InputError, match="no column 'aproved'"):
        check(model, model, NEVER_FIRST, domain=None, data=tmp_path / "rows.csv", label_column="aproved")
