"""A slice of the rejection trials, proof that they can fail, and the audit of proofs by engines with a planted bug."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import test_soundness
from campaign import forgeries
from campaign.cases import Tally
from campaign.forgeries import ALTERATIONS, KINDS, Forgeries, certify, tight_case, verdict

from vere_spec.audit import certificate, replay
from vere_spec.search.crosscheck import Replay

SEARCHES = {"compiled": "inputs", "neuron": "lemmas", "batched": "batched"}


def test_no_forged_certificate_is_accepted(tmp_path):
    total = Tally()
    for number in range(2 * len(KINDS)):
        total += Forgeries(0, number, tmp_path, rounds=1).run()
    assert total.faults == []
    assert total.counts["verdict: rejected"] > 300 and total.counts["networks: certified with splits"] > 2
    assert all(total.counts[f"kind: {network.__name__}, {search}"] for network, search in KINDS)
    assert all(total.counts[f"alteration: {name}"] for name in ALTERATIONS)


def cover_any_branch(patch):
    patch.setattr(certificate.Proof, "covers", lambda *call: True)


def allow_a_little(patch):
    patch.setattr(replay, "NEGLIGIBLE", -1e-3)


@pytest.mark.parametrize("plant", [cover_any_branch, allow_a_little])
def test_the_trials_catch_an_auditor_that_is_too_trusting(plant, monkeypatch, tmp_path):
    plant(monkeypatch)
    trials = (Forgeries(0, number * len(KINDS), tmp_path, rounds=1) for number in range(20))
    assert any("accepted after" in fault for trial in trials for fault in trial.run().faults)


@pytest.fixture(scope="module")
def violated(tmp_path_factory):
    """The files of a numbered case that onnxruntime violates by a hair, or None."""
    folder = tmp_path_factory.mktemp("violated")

    @cache
    def violated(number):
        rng = np.random.default_rng([7, number])
        case = tight_case(rng, forgeries.dense, folder, 1000.0 if number % 2 else 2.0)  # where biases hardly count
        case = case and forgeries.moved_thresholds(rng, case)
        return case and case.save(folder / str(number))

    return violated


def leaking(layer):
    """A certificate has only plain Relus, whose slope of zero is not changed by flipping it."""
    return replace(layer, leak=-0.01) if layer.leak < 1 else layer


@pytest.mark.parametrize(("plant", "engine"), test_soundness.PLANTED)
def test_the_audit_catches_a_planted_bug(plant, engine, violated, monkeypatch, tmp_path):
    """The last comparison with onnxruntime is off, so that the wrong proof gets as far as a certificate."""
    plant(monkeypatch)
    monkeypatch.setattr(Replay, "refutes", lambda *call: False)
    monkeypatch.setattr(test_soundness, "flipped", leaking)
    path, cases = tmp_path / "wrong.cert", filter(None, map(violated, range(200)))
    wrongly_proved = next(files for files in cases if certify(*files, path, SEARCHES[engine], 0.2))
    assert verdict(*wrongly_proved, path) != "accepted"
