"""The two engines taking turns at one region."""

import numpy as np
import pytest
from models import random_layers, save_dense
from properties import at_most, replaying

from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search import branching
from vere_spec.search.batched import work
from vere_spec.search.proof import Settings
from vere_spec.search.splitting import Prover

INPUTS = 8


@pytest.fixture
def task(tmp_path):
    """A model, and a region whose bad case starts `room` times the outputs' spread below a sample's lowest."""
    rng = np.random.default_rng(0)
    save_dense(tmp_path / "model.onnx", random_layers(rng, INPUTS, 16, 16, 1))
    model = Model.load(tmp_path / "model.onnx")
    y = model(rng.choice([-1.0, 0.0, 1.0], (20_000, INPUTS)))
    return model, lambda room: at_most([1], y.min() - room * np.ptp(y), [-1] * INPUTS, [1] * INPUTS)


def in_turns(model, region, seconds=60):
    referee = replaying(model, region)
    rival = Prover(model.network, region, referee, "float")
    return branching.prove(model.network, region, referee, Settings(), Budget.of(seconds, 1), rival), rival


def test_a_proof_in_turns_is_the_proof_in_one_go(task):
    model, region = task
    whole, parts = (Prover(model.network, region(0.05), lambda _: None, "float") for _ in range(2))
    statuses = []
    while not parts.finished:
        statuses.append(parts.advance(Budget(), until=0).status)
    assert len(statuses) > 2 and statuses == ["timeout"] * (len(statuses) - 1) + ["proved"]
    assert parts.proof == whole.advance(Budget())


@pytest.mark.parametrize(("room", "status"), [(0.05, "proved"), (-0.05, "violated")])
@pytest.mark.parametrize(("rate", "rival_wins"), [(0, False), (1e9, True)])
def test_the_first_to_finish_decides(task, room, status, rate, rival_wins, monkeypatch):
    monkeypatch.setattr(work, "WORK_PER_EFFORT", rate)
    model, region = task
    proof, rival = in_turns(model, region(room))
    assert (proof.status, rival.finished, bool(proof.witness)) == (status, rival_wins, status == "violated")


def test_the_rival_goes_on_where_splitting_neurons_gives_up(task, monkeypatch):
    monkeypatch.setattr(branching, "_split_neurons", lambda *_: iter(()))
    monkeypatch.setattr(work, "WORK_PER_EFFORT", 1e-4)
    model, region = task
    proof, rival = in_turns(model, region(0.05))
    assert proof.status == "proved" and rival.finished


def test_the_rival_goes_on_where_the_whole_regions_bounds_overflow(task, monkeypatch):
    sweep = branching.sweep
    monkeypatch.setattr(branching, "sweep", lambda *call: (s := sweep(*call))._replace(in_range=~s.in_range))
    monkeypatch.setattr(work, "WORK_PER_EFFORT", 1e-4)
    model, region = task
    proof, rival = in_turns(model, region(0.05))
    assert proof.status == "proved" and rival.finished


def test_an_unfinished_rival_proves_nothing(task):
    model, region = task
    proof, rival = in_turns(model, region(0.05), seconds=0)
    assert proof.status == "timeout" and not rival.finished


def test_a_violated_region_stays_violated(task):
    model, region = task
    prover = Prover(model.network, region(-0.05), replaying(model, region(-0.05)), "float")
    first = prover.advance(Budget())
    assert first.status == "violated" and prover.advance(Budget()) is first
