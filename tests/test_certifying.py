"""`--certificate` on the commands: what is written, what is refused, and what becomes of an old file."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from campaign.forgeries import SEARCHES, certify, read_proofs
from commands import command, read_results
from models import Graph, random_layers, run, save_dense, save_toy
from onnx import helper
from properties import SPECS, write_property, write_query, write_threshold

import vere_spec
from vere_spec.audit.certificate import CASES, SPLIT
from vere_spec.audit.command import audit
from vere_spec.network.model import Model
from vere_spec.search import compiled, engines

BOX = "input a, b in -1..1\n"


def write(name, text):
    Path(name).write_text(text)
    return name


def exported(rules, model):
    return [file for rule in vere_spec.export(rules, model, "exported").rules for file in rule.files]


def test_several_properties_share_a_file_that_the_reports_name(toys):
    other = write_property(toys / "other.vnnlib", [0, 0], [3, 3], 2, "(or (>= Y_1 4) (<= Y_0 -1))")
    words = "verify", "toy.onnx", "safe.vnnlib", other, "--certificate", "proofs/toy.cert"
    done = command(*words, "--report", "page.html", "--summary", "summary.md")
    assert done.exit_code == 0 and audit("toy.onnx", [other, "safe.vnnlib"], "proofs/toy.cert") == []
    assert all("proofs/toy.cert" in text for text in (done.stdout, *map(Path.read_text, toys.glob("*.[hm][td]*"))))
    assert json.loads(command(*words, "--json").stdout)["certificate"] == "proofs/toy.cert"
    assert audit("toy.onnx", ["unsafe.vnnlib"], "proofs/toy.cert")


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("verify toy.onnx safe.vnnlib unsafe.vnnlib", 1),
        ("verify toy.onnx safe.vnnlib --timeout 0", 3),
        ("verify missing.onnx safe.vnnlib", 2),
        ("check toy.onnx toy.onnx unsafe.vnnlib", 1),
        ("repair toy.onnx unsafe.vnnlib --timeout 0", 3),
        ("repair toy.onnx unsafe.vnnlib --no-proof", 2),
    ],
)
def test_no_certificate_is_left_without_a_proof(toys, words, code):
    assert vere_spec.verify("toy.onnx", "safe.vnnlib", certificate="old.cert").certificate.is_file()
    done = command(*words.split(), "--certificate", "old.cert", "--json")
    assert done.exit_code == code and not json.loads(done.stdout).get("certificate")
    assert not Path("old.cert").exists()


@pytest.mark.parametrize("name", ["toy.onnx", "unsafe.vnnlib", "rows.npz", "."])
def test_no_other_file_is_replaced(toys, name):
    np.savez("rows.npz", x=np.zeros((1, 2)))
    before = {path: path.read_bytes() for path in toys.iterdir()}
    assert command("verify", "toy.onnx", "safe.vnnlib", "--certificate", name).exit_code == 2
    assert before == {path: path.read_bytes() for path in toys.iterdir()}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("verify tanh.onnx safe.vnnlib", "Tanh"),
        ("verify toy.onnx typed.vnnlib", "VNN-LIB 2.0"),
        ("verify toy.onnx whole.rules", "whole inputs: b."),
        ("verify toy.onnx pair.rules", "the rule 'fair' in pair.rules: it is over two runs"),
        ("verify tanh.onnx pair.rules whole.rules", "Tanh.*two runs.*whole inputs"),
        ("verify toy.onnx empty.vnnlib", "a branch that only a strict inequality"),
        ("verify toy.onnx safe.vnnlib --junit new.cert", "would overwrite"),
        ("check toy.onnx tanh.onnx safe.vnnlib", "tanh.onnx.*Tanh"),
        ("repair toy.onnx unsafe.vnnlib --keep pair.rules", "two runs"),
        ("repair toy.onnx unsafe.vnnlib --method guard", "--method guard"),
        ("repair toy.onnx unsafe.vnnlib -o toy.nnet", "reads only ONNX"),
        ("repair toy.onnx unsafe.vnnlib -o new.cert", "both the model and its certificate"),
    ],
)
def test_what_cannot_be_certified_is_named_before_any_search(toys, words, named, monkeypatch):
    save_dense(toys / "tanh.onnx", random_layers(np.random.default_rng(0), 2, 3, 2), "Tanh")
    write_query(toys / "typed.vnnlib", 2)
    write_property(toys / "empty.vnnlib", [0, 0], [1, 1], 2, "(>= Y_0 2)", "(assert (or (< X_0 0) (> X_1 0.5)))")
    write("whole.rules", "input a in -1..1\ninput b in 0..9 whole\nrule low: Y_0 < 2")
    write("pair.rules", BOX + "rule fair: Y_0 ignores b")
    monkeypatch.delattr("vere_spec.search.decide.Verification")
    done = command(*words.split(), "--certificate", "new.cert")
    assert done.exit_code == 2 and re.search(named, done.stderr)
    assert not Path("new.cert").exists()


def test_rules_are_audited_by_their_export(toys):
    np.savez("points.npz", x=[[0.9, 0.1], [0.2, 0.7]])
    rules = [
        "rule order: if a > 0.5 and b < 0.25 then decision is left",
        "rule sum: if a + b <= -0.5 or a - 2 * b > 2.5 then right < 0.6 and left - a <= 1.1",
        'rule firm: decision is steady within 0.1 of "points.npz"',
    ]
    write("toy.rules", BOX + "outputs left, right\n" + "\n".join(rules))
    done = command("verify", "toy.onnx", "toy.rules", "--certificate", "toy.cert")
    assert done.exit_code == 0 and "vere-spec export" in done.stdout
    assert len(files := exported("toy.rules", "toy.onnx")) == 4 and audit("toy.onnx", files, "toy.cert") == []


@pytest.mark.parametrize("name", ["sklearn_binary", "sklearn_multiclass", "keras_dense"])
def test_the_advice_on_a_last_softmax_or_sigmoid_can_be_followed(name, shared, in_tmp_path):
    model, rows = shared / "exports" / f"{name}.onnx", shared / "exports" / f"{name}.csv"
    refused = command("verify", model, shared / "exports" / f"{name}_holds.vnnlib", "--certificate", "a.cert")
    assert command(*shlex.split(re.search("`vere-spec (.*)`", refused.stderr)[1])).exit_code == 0
    x = np.genfromtxt(rows, delimiter=",")[-50:]
    decisions = Model.load(model)(x).argmax(axis=1)
    assert (run("logits.onnx", x).argmax(axis=1) == decisions).all() and decisions.any()
    ranges = (f"input x{i} in {value - 0.001:f}..{value + 0.001:f}" for i, value in enumerate(x[0]))
    write("near.rules", "\n".join([*ranges, f"rule stays: decision is Y_{decisions[0]}"]))
    assert command("verify", "logits.onnx", "near.rules", "--certificate", "a.cert").exit_code == 0
    assert audit("logits.onnx", exported("near.rules", "logits.onnx"), "a.cert") == []
    assert "must come from" in command("logits", "logits.onnx", "-o", "again.onnx").stderr


@pytest.mark.parametrize("search", SEARCHES)
def test_outputs_and_relus_that_the_property_does_not_need(search, tmp_path):
    g = Graph([1, 3], seed=3)
    unused = g.dense(g("Relu", g.dense("x", 3, 4)), 4, 2)
    g.dense(g("Relu", g.dense(g("Relu", g.dense("x", 3, 8)), 8, 8)), 8, 1)
    proto = onnx.load(g.save(tmp_path / "heads.onnx"))
    highest = run(tmp_path / "heads.onnx", np.random.default_rng(0).uniform(-2, 2, (2000, 3)).clip(-1, 1)).max()
    proto.graph.output.insert(0, helper.make_tensor_value_info(unused, onnx.TensorProto.FLOAT, [1, 2]))
    onnx.save(proto, model := tmp_path / "heads.onnx")
    prop = write_property(tmp_path / "third.vnnlib", [-1] * 3, [1] * 3, 3, f"(>= Y_2 {highest + 0.01:f})")
    assert certify(model, prop, path := tmp_path / "heads.cert", search, 60) and audit(model, [prop], path) == []


def test_a_search_that_starts_again_after_lemmas_leaves_only_its_last_trees(tmp_path, monkeypatch):
    model = save_dense(tmp_path / "deep.onnx", random_layers(np.random.default_rng(1), 10, 14, 14, 14, 2))
    x = np.random.default_rng(0).choice([-1.0, 1.0], (1024, 10))
    low, high = np.sort(run(model, x)[:, 0])[[0, -1]]
    bad = f"(or (>= Y_0 {high + 0.3 * (high - low):f}) (<= Y_0 {low - 9 * (high - low):f}))"
    prop, path = write_property(tmp_path / "far.vnnlib", [-1] * 10, [1] * 10, 2, bad), tmp_path / "deep.cert"
    monkeypatch.setattr(compiled, "FIRST_REVIEW", 1e-5)
    monkeypatch.setattr(compiled, "TIGHTENING", 0.1)
    assert certify(model, prop, path, "neurons", 60) and audit(model, [prop], path) == []
    [proof] = read_proofs(path)
    node, kind = proof["steps"][:, :2].T
    assert {SPLIT, CASES} == set(kind[node == 0]) and len(proof["cases"]) == 2
    assert np.isin(node, [0, *proof["splits"][:, 1:].ravel(), *proof["cases"][:, 1]]).all()


def test_a_repair_certifies_its_file_by_its_own_last_proofs(in_tmp_path, monkeypatch):
    demo = SPECS.parent / "demo"
    model, prop = demo / "avoid.onnx", demo / "head_on.vnnlib"
    kept = write_property(Path("kept.vnnlib"), [0] * 4, [1] * 4, 3, "(>= Y_0 1000)")
    with monkeypatch.context() as patch:
        patch.delattr(engines, "prove")
        limits = {"domain": demo / "airspace.vnnlib", "decision": "argmax"}
        result = vere_spec.repair(model, prop, output="new.onnx", keep=kept, certificate="new.cert", **limits)
    assert result.status == "repaired" and audit("new.onnx", [prop, kept], result.certificate) == []
    assert audit(model, [prop], "new.cert")
    checked = vere_spec.check(model, "new.onnx", prop, keep=kept, certificate="checked.cert", **limits)
    assert audit("new.onnx", [prop, kept], checked.certificate) == []


def test_a_model_that_needs_no_repair_is_certified_too(toys):
    done = command("repair", "toy.onnx", "safe.vnnlib", "--certificate", "same.cert", "--arithmetic", "real")
    assert "vere-spec-audit --arithmetic real" in done.stdout
    assert audit("toy.repaired.onnx", ["safe.vnnlib"], "same.cert", "real") == []


def test_a_module_is_certified_by_the_onnx_file_that_a_repair_writes(toys):
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    with pytest.raises(vere_spec.InputError, match="needs an ONNX file"):
        vere_spec.verify(module, "safe.vnnlib", certificate="module.cert")
    x = 2 * torch.rand(500, 2) - 1
    prop = write_threshold(toys / "top.vnnlib", f"{module(x)[:, 0].quantile(0.99).item():f}")
    result = vere_spec.repair(module, prop, output="module.onnx", data=x, certificate="module.cert")
    assert result.status == "repaired" and audit("module.onnx", [prop], "module.cert") == []


def test_acasxu_certifies_each_row_that_holds(shared, in_tmp_path):
    networks = shared / "benchmarks" / "acasxu" / "onnx"
    assert command("acasxu", "verify", "-o", "out", "--networks", networks, "--only", "2_4", "--certificates").exit_code
    rows = read_results(Path("out"))
    assert [bool(row["certificate"]) for row in rows] == [True, False, True, True]
    assert audit(networks / rows[2]["onnx"], [SPECS / rows[2]["vnnlib"]], Path("out", rows[2]["certificate"])) == []


def test_nothing_is_imported_for_a_certificate_that_is_not_asked_for(tmp_path):
    files = save_toy(tmp_path / "toy.onnx"), write_threshold(tmp_path / "safe.vnnlib", 2)
    script = "import sys, vere_spec; print(vere_spec.verify(*sys.argv[1:]).verdict, *sys.modules)"
    verdict, *modules = subprocess.check_output([sys.executable, "-c", script, *files], text=True).split()
    assert verdict == "holds" and not {"vere_spec.audit", "vere_spec.certificates"} & set(modules)
