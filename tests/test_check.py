"""The metrics, on networks whose figures follow by hand: y = (x, t) decides for the first output where x > t."""

import numpy as np
import pytest
from models import save_dense
from properties import write_property

import vere_spec


@pytest.fixture
def check(tmp_path):
    def model(level):
        return save_dense(tmp_path / f"{level}.onnx", [(np.array([[1.0], [0.0]]), np.array([0.0, level]))])

    # The original, with t = 0.8, violates on a third of the region.
    prop = write_property(tmp_path / "p.vnnlib", [0.6], [0.9], 2, "(>= Y_0 Y_1)")
    domain = write_property(tmp_path / "d.vnnlib", [0], [1], 0, None)
    defaults = {"domain": domain, "decision": "argmax", "min_agreement": 0}
    return lambda level, **options: vere_spec.check(model(0.8), model(level), prop, **{**defaults, **options})


def about(value):
    return pytest.approx(value, abs=2.5)


def test_a_full_repair(check):
    result = check(0.95)
    assert (result.verdict, result.exit_code, result.rsr, result.generalization, result.drawdown) == (
        "holds",
        0,
        None,
        100,
        0,
    )
    agreement = result.drift.best
    assert result.agreement == about(85) and agreement.minority.percent == about(25)
    assert agreement.outside.percent == about(100 * 0.65 / 0.7) and agreement.inside.percent == about(200 / 3)
    assert [(change.layer, change.parameters, change.largest) for change in result.changes] == [
        (1, 1, pytest.approx(0.15))
    ]


def test_half_a_repair(check, tmp_path):
    np.save(tmp_path / "own.npy", np.array([[0.81], [0.82], [0.83], [0.89], [0.7]]))
    result = check(0.85, counterexamples=tmp_path / "own.npy")
    assert (result.verdict, result.exit_code, result.rsr, result.safety.rsr.samples) == ("violated", 1, 75, 4)
    assert result.generalization == about(50)


def test_a_change_for_the_worse(check):
    result = check(0.7)
    assert result.drawdown == about(50) and result.generalization == 0


def test_a_missed_threshold_fails_a_model_that_holds(check):
    result = check(0.95, min_agreement=95)
    assert (result.verdict, result.status, result.exit_code) == ("holds", "missed", 1)


def test_without_a_decision_an_output_that_was_constant_must_stay_so(check):
    result = check(0.95, decision="none")
    assert result.agreement is None and result.exit_code == 1 and "Y_1" in result.message


def test_labelled_data_gives_accuracy(check, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([[0.1], [0.2], [0.92], [0.99]]), y=np.array([1, 1, 0, 0]))
    drift = check(0.95, domain=None, data=tmp_path / "data.npz").drift
    assert (drift.accuracy_before.percent, drift.accuracy_after.percent, drift.best.overall.samples) == (100, 75, 4)
