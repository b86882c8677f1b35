"""Pausing and going on: tasks, engines at one region, and properties under one time limit."""

import gc
import itertools
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from engines import batched, obligation, run_rounds
from models import random_layers, save_dense
from properties import at_most, write_property

from vere_spec.bounds.batched.crown import Relaxed
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.search import decide, engines, scheduler, verification
from vere_spec.search.attacks import Attacker
from vere_spec.search.batched import strategy
from vere_spec.search.compiled import CompiledSplitting
from vere_spec.search.proof import Proof, ProvedRegion, Settings
from vere_spec.search.scheduler import TIME_SLICE, Task, charge, pause, take_turns
from vere_spec.spec.vnnlib import read_property

INPUTS = 8
CUBE = [-1] * INPUTS, [1] * INPUTS


def working(name, slices, log):
    def function():
        try:
            for _ in range(slices):
                log.append(name)
                charge(TIME_SLICE)
                pause()
            return name
        finally:
            log.append(f"{name} ended")

    return function


def test_tasks_share_the_work_by_weight_and_the_losers_are_closed():
    log = []
    assert take_turns([Task(working("a", 30, log), weight=3), Task(working("b", 30, log))]) == "a"
    assert log.count("b") in (10, 11) and log[-2:] == ["a ended", "b ended"]


def test_a_result_that_is_not_final_leaves_the_others_running():
    tasks = [Task(working(name, slices, [])) for name, slices in (("a", 1), ("b", 5), ("c", 9))]
    assert take_turns(tasks, lambda name: name == "b") == "b"


def test_closing_a_task_closes_those_inside_it():
    log = []
    outer = Task(lambda: take_turns([Task(working(name, 99, log)) for name in "ab"]))
    for _ in range(4):
        outer.step()
    outer.close()
    assert log == ["a", "b", "a", "b", "a ended", "b ended"] and outer.result is None
    assert outer.work == pytest.approx(4 * TIME_SLICE)


def test_an_error_in_a_task_reaches_the_caller():
    log = []
    with pytest.raises(ZeroDivisionError):
        take_turns([Task(working("a", 99, log)), Task(lambda: 1 / 0)])
    assert log[-1] == "a ended"


@pytest.fixture
def model(tmp_path):
    return Model.load(save_dense(tmp_path / "model.onnx", random_layers(np.random.default_rng(0), INPUTS, 16, 16, 1)))


def threshold(model, room):
    """`room` times the output's spread below a sample's lowest."""
    y = model(np.random.default_rng(0).choice([-1.0, 0.0, 1.0], (20_000, INPUTS)))
    return y.min() - room * np.ptp(y)


def below(model, room):
    return obligation(at_most([1], threshold(model, room), *CUBE), model)


def test_a_compiled_proof_in_turns_is_the_proof_in_one_go(model):
    whole, parts = (CompiledSplitting(model.network, below(model, 0.05)) for _ in range(2))
    statuses = [run_rounds(parts, 1).status]
    while statuses[-1] == "timeout":
        statuses.append(run_rounds(parts, 1).status)
    assert len(statuses) > 2 and statuses[-1] == whole.run().status == "proved"
    assert parts.obligation.branches == whole.obligation.branches


def test_batched_proofs_that_interrupt_each_other_are_the_proofs_in_one_go(model, monkeypatch):
    monkeypatch.setattr(scheduler, "TIME_SLICE", 1e-4)
    alone, together = ([below(model, room) for room in (0.05, 0.1)] for _ in range(2))
    assert all(batched(model.network, task).status == "proved" for task in alone)
    tasks, settings = [strategy.batched_task(model.network, task) for task in together], torch.get_num_threads()
    take_turns(tasks, lambda _: False)
    assert [task.result.status for task in tasks] == ["proved"] * 2
    assert [task.branches for task in together] == [task.branches for task in alone]
    assert torch.get_num_threads() == settings and not torch.is_inference_mode_enabled()


def test_a_finished_or_abandoned_proof_frees_its_bounds_at_once(model):
    gc.collect()
    gc.disable()
    try:
        assert batched(model.network, below(model, 0.1)).status == "proved"
        with closing(strategy.batched_task(model.network, below(model, 0.05))) as task:
            for _ in range(3):
                task.step()
        assert task.result is None and not any(type(each) is Relaxed for each in gc.get_objects())
    finally:
        gc.enable()


def test_a_violated_region_stays_violated(model):
    search = CompiledSplitting(model.network, below(model, -0.05))
    first = search.run()
    assert first.status == "violated" and search.run() == first


def test_a_search_whose_round_was_interrupted_proves_nothing(model, monkeypatch):
    search = CompiledSplitting(model.network, below(model, 0.05))
    monkeypatch.setattr(search._pool, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search.run()
    assert not len(search) and search.proof.status == "timeout"
    with pytest.raises(RuntimeError):
        search.run()


@pytest.fixture
def compiled_searches(monkeypatch):
    """Those that `engines.prove` makes. They split inputs, and get no head start."""
    made = []
    monkeypatch.setattr(engines.compiled, "splits_neurons", lambda *_: False)
    monkeypatch.setattr(engines, "HEAD_START", 1e-9)
    monkeypatch.setattr(scheduler, "TIME_SLICE", 1e-9)
    monkeypatch.setattr(engines.compiled, "CompiledSplitting", lambda *a: made.append(CompiledSplitting(*a)) or made[0])
    return made


@pytest.mark.parametrize(("even_inputs", "compiled_wins"), [(1e-3, False), (1e4, True)])
def test_the_first_engine_to_finish_decides(model, even_inputs, compiled_wins, compiled_searches, monkeypatch):
    monkeypatch.setattr(engines, "EVEN_INPUTS", even_inputs)
    assert engines.prove(model.network, below(model, 0.05)).status == "proved"
    assert (compiled_searches[0].proof.status == "proved") == compiled_wins


@pytest.mark.parametrize("obstacle", ["rounding", "overflow"])
def test_the_compiled_engine_goes_on_where_the_batched_one_gives_up(model, obstacle, compiled_searches, monkeypatch):
    monkeypatch.setattr(engines, "EVEN_INPUTS", 1e-3)
    propagate = strategy.propagate
    if obstacle == "overflow":
        monkeypatch.setattr(
            strategy,
            "propagate",
            lambda *call, **options: (s := propagate(*call, **options))._replace(in_range=~s.in_range),
        )
    else:
        monkeypatch.setattr(strategy, "_split_neurons", lambda *_: Proof("rounding", is_final=False))
    assert engines.prove(model.network, below(model, 0.05)).status == "proved" == compiled_searches[0].proof.status


def test_no_time_proves_nothing(model):
    assert engines.prove(model.network, replace(below(model, 0.05), budget=Budget.of(0))).status == "timeout"


@pytest.fixture
def properties(model, tmp_path):
    def make(**rooms):
        bad = {name: f"(<= Y_0 {threshold(model, room)})" for name, room in rooms.items()}
        return [read_property(write_property(tmp_path / f"{name}.vnnlib", *CUBE, 1, bad[name])) for name in bad]

    return make


@pytest.fixture
def clock(monkeypatch):
    """Time passes only as the compiled engine works, by a second a round."""
    now, bound_and_branch = [0.0], CompiledSplitting._bound_and_branch

    def a_second_a_round(search):
        found = bound_and_branch(search)
        now[0] += 1
        charge(1)
        return found

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(verification, "RESTART_DELAY", math.inf)
    monkeypatch.setattr("vere_spec.search.branch_and_bound.FIRST_ATTACK", math.inf)
    monkeypatch.setattr(CompiledSplitting, "_bound_and_branch", a_second_a_round)
    monkeypatch.setattr(engines, "HEAD_START", math.inf)
    monkeypatch.setattr(engines.compiled, "splits_neurons", lambda *_: False)
    return now


def test_time_for_all_proofs_is_enough_in_any_order(model, properties, clock):
    props = properties(a_hard=0.05, b_easy=0.3, c_hard=0.06, d_easy=0.5)
    alone = [decide.decide(model, prop, Settings(), Budget()) for prop in props]
    needed = sum(decision.seconds for decision in alone)
    assert alone[0].seconds > needed / 4 + 1  # more than its first turn
    for order in itertools.islice(itertools.permutations(props), 0, None, 7):
        found = decide.decide_all(model, order, Settings(), Budget.of(needed + 0.5))
        assert [(found[p].verdict, found[p].branches) for p in props] == [("holds", d.branches) for d in alone]


def test_with_too_little_time_the_order_changes_no_verdict(model, properties, clock):
    props = properties(a_hard=0.05, b_easy=0.5, c_hard=0.051)
    seconds = 1.5 * decide.decide(model, props[0], Settings(), Budget()).seconds
    outcomes = set()
    for order in itertools.permutations(props):
        clock[0] = 0.0
        found = decide.decide_all(model, order, Settings(), Budget.of(seconds))
        outcomes.add(tuple((found[prop].verdict, found[prop].branches) for prop in props))
    [outcome] = outcomes
    assert outcome[1][0] == "holds" and "unknown" in (outcome[0][0], outcome[2][0])


def test_a_hard_property_does_not_hide_a_violation_that_only_the_prover_finds(model, properties, clock):
    hard, violated = properties(a_hard=0.05, b_violated=-0.2)
    found = decide.find_violations(model, [hard, violated], Settings(attack=False), Budget.of(6))
    assert found[hard].timed_out and found[violated].verdict == "violated"


def test_a_proof_that_is_dropped_for_memory_starts_again_only_with_more_time(model, properties, clock, monkeypatch):
    hard, other = properties(a_hard=0.05, b_hard=0.051)
    needed = decide.decide(model, hard, Settings(), Budget()).seconds
    monkeypatch.setattr(decide, "MOST_MEMORY", 0)
    found = decide.decide_all(model, [hard, other], Settings(), Budget.of(needed))
    assert all(decision.timed_out and decision.seconds >= needed / 2 - 2 for decision in found.values())
    easy = properties(**{f"c{i}": 5 for i in range(4)})
    monkeypatch.setattr(decide, "FIRST_TURN", 0)  # so that the hard one's first turn is a fifth of the time
    found = decide.decide_all(model, [hard, *easy], Settings(), Budget.of(2 * needed))
    assert {decision.verdict for decision in found.values()} == {"holds"}


def test_every_property_is_attacked_before_any_is_proved(model, properties, clock):
    *hard, violated = properties(**{f"a{i}": 0.05 for i in range(3)}, z=-0.5)
    assert decide.decide_all(model, [*hard, violated], Settings(), Budget.of(3.5))[violated].verdict == "violated"


def test_a_compiled_round_that_the_clock_interrupts_loses_nothing(model):
    whole, parts = (CompiledSplitting(model.network, below(model, 0.05)) for _ in range(2))
    task, steps = Task(parts.run), 0
    while task.result is None:
        task.step(deadline=0)
        steps += 1
    assert task.result == whole.run() and parts.obligation.branches == whole.obligation.branches and steps > 200


def test_an_obstacle_is_reported_even_if_the_last_attacks_run_out_of_time(model, properties, clock, monkeypatch):
    def slow_attack(attacker, *efforts):
        clock[0] += 100 * (len(efforts) > 1)
        pause()

    monkeypatch.setattr(engines, "prove", lambda *_: Proof("rounding"))
    monkeypatch.setattr(Attacker, "attack", slow_attack)
    found = decide.decide(model, *properties(safe=0.1), Settings(), Budget.of(10))
    assert (found.verdict, found.timed_out) == ("unknown", False) and "--arithmetic real" in found.reason


def test_new_attacks_run_beside_a_proof_that_drags_on(model, properties, monkeypatch):
    [prop], attack = properties(violated=-0.1), Attacker.attack
    monkeypatch.setattr(Attacker, "attack", lambda attacker, *efforts: attack(attacker))
    monkeypatch.setattr(engines, "prove", lambda *_: working("endless", 10**9, log)())
    log = []
    with closing(verification.Verification(model, prop, Settings(), Budget.of(60))) as turns:
        assert turns.advance(math.inf).verdict == "violated"
    assert len(log) >= verification.RESTART_DELAY / TIME_SLICE


def test_a_proof_counts_only_for_its_own_network_region_and_arithmetic(model, properties):
    violated, other = properties(violated=-0.1, other=0.1)
    claim = ProvedRegion(model.network, violated.regions[0], "float")
    for wrong in {"network": replace(model.network)}, {"region": other.regions[0]}, {"arithmetic": "real"}:
        found = decide.decide(model, violated, Settings(attack=False), Budget.of(60), {replace(claim, **wrong)})
        assert found.verdict == "violated" and found.branches
    assert not decide.decide(model, violated, Settings(), Budget.of(60), {claim}).branches
