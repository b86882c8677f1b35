import numpy as np
import onnx
import pytest
from models import random_layers, run, save_dense, save_graph
from properties import write_property

import vere_spec
from vere_spec import InputError

LOW, HIGH = np.full(3, 0.3), np.full(3, 0.6)


def region_points(low=LOW, high=HIGH):
    return np.random.default_rng(1).uniform(low, high, (2000, len(low)))


def failing_task(folder, hidden="Relu", last=None, dtype=np.float32, sizes=(3, 16, 16, 3), low=LOW, high=HIGH):
    """A network whose first output is over a threshold on a twentieth of the region."""
    model = save_dense(folder / "net.onnx", random_layers(np.random.default_rng(3), *sizes), hidden, last, dtype)
    y = run(model, region_points(low, high), dtype)
    output = int(y.std(axis=0).argmax())
    threshold = float(np.quantile(y[:, output], 0.95))
    prop = write_property(folder / "prop.vnnlib", low, high, sizes[-1], f"(>= Y_{output} {threshold!r})")
    return model, prop, lambda path: (run(path, region_points(low, high), dtype)[:, output] < threshold).all()


def outline(path):
    model = onnx.load(path)
    nodes = [(node.op_type, list(node.input), list(node.output)) for node in model.graph.node]
    return nodes, list(model.graph.input), list(model.graph.output), list(model.opset_import), model.ir_version


@pytest.mark.parametrize(("method", "norm"), [("auto", "linf"), ("vere", "linf"), ("lp", "linf"), ("lp", "l1")])
def test_every_method_writes_a_proved_model_with_the_same_graph(method, norm, tmp_path):
    model, prop, is_safe = failing_task(tmp_path)
    original = model.read_bytes()
    result = vere_spec.repair(model, prop, method=method, norm=norm, samples=500, decision="argmax", min_agreement=80)
    assert (result.status, result.verdict, result.exit_code) == ("repaired", "holds", 0)
    assert result.output == tmp_path / "net.repaired.onnx"
    assert (result.rsr, result.generalization, result.drawdown) == (100, 100, 0)
    assert is_safe(result.output) and not is_safe(model)
    assert vere_spec.verify(result.output, prop).verdict == "holds"
    assert outline(result.output) == outline(model) and model.read_bytes() == original


@pytest.mark.parametrize(
    "form",
    [
        {"last": "Relu"},
        {"last": "Sigmoid"},
        {"last": "Tanh"},
        {"last": "Softmax"},
        {"hidden": "Tanh"},
        {"hidden": "LeakyRelu"},
        {"dtype": np.float64},
        {"sizes": (3, 16, 1)},
        {"sizes": (3, 2)},
    ],
    ids=str,
)
def test_other_networks_are_repaired(form, tmp_path):
    model, prop, is_safe = failing_task(tmp_path, **form)
    result = vere_spec.repair(model, prop, min_agreement=80, max_deviation=1, timeout=120)
    assert result.status == "repaired", result.message
    assert is_safe(result.output)


def test_a_last_convolution_is_repaired(tmp_path):
    rng = np.random.default_rng(0)
    first, last = ([rng.normal(size=shape), rng.normal(size=shape[0])] for shape in ((4, 1, 2), (1, 4, 2)))
    steps = [("Conv", first, {}), ("Relu", [], {}), ("Conv", last, {}), ("Flatten", [], {})]
    model, x = save_graph(tmp_path / "conv.onnx", steps, [1, 4]), region_points(np.full(4, 0.3), np.full(4, 0.6))
    threshold = float(np.quantile(run(model, x)[:, 0], 0.9))
    prop = write_property(tmp_path / "p.vnnlib", [0.3] * 4, [0.6] * 4, 2, f"(>= Y_0 {threshold!r})")
    result = vere_spec.repair(model, prop, decision="none", max_deviation=1, timeout=120)
    assert result.status == "repaired", result.message
    assert (run(result.output, x)[:, 0] < threshold).all()


def test_with_many_inputs_the_bound_is_trained(tmp_path):
    rng = np.random.default_rng(0)
    model = save_dense(tmp_path / "wide.onnx", random_layers(rng, 60, 32, 32, 3))
    centre = rng.normal(size=60)
    first, second = np.argsort(-run(model, centre[None])[0])[:2]
    prop = write_property(tmp_path / "p.vnnlib", centre - 0.15, centre + 0.15, 3, f"(>= Y_{second} Y_{first})")
    np.save(tmp_path / "data.npy", rng.normal(size=(4000, 60)))
    assert vere_spec.verify(model, prop).verdict == "violated"
    result = vere_spec.repair(model, prop, data=tmp_path / "data.npy", decision="argmax", min_agreement=90)
    assert result.status == "repaired", result.message
    assert result.drift.agreements[0].overall.samples == 2000


def test_a_band_that_is_narrower_than_the_margins_is_repaired(tmp_path):
    model = save_dense(tmp_path / "net.onnx", random_layers(np.random.default_rng(0), 3, 16, 16, 2))
    y = run(model, region_points())[:, 0]
    low, high = (float(np.median(y) + side * 0.02 * y.std()) for side in (-1, 1))
    prop = write_property(tmp_path / "p.vnnlib", LOW, HIGH, 2, f"(or (<= Y_0 {low!r}) (>= Y_0 {high!r}))")
    result = vere_spec.repair(model, prop, rewrite_region=True, min_agreement=0, max_deviation=np.inf)
    assert result.status == "repaired", result.message
    repaired = run(result.output, region_points())[:, 0]
    assert ((low < repaired) & (repaired < high)).all()


def test_a_kept_property_still_holds_where_the_plain_repair_breaks_it(tmp_path):
    model = save_dense(tmp_path / "line.onnx", [(np.eye(1), np.zeros(1))])
    cap = write_property(tmp_path / "cap.vnnlib", [0], [1], 1, "(>= Y_0 0.9)")
    floor = write_property(tmp_path / "floor.vnnlib", [0.5], [0.6], 1, "(<= Y_0 0.49)")
    plain = vere_spec.repair(model, cap, max_deviation=1)
    assert vere_spec.verify(plain.output, floor).verdict == "violated"
    kept = vere_spec.repair(model, cap, keep=[floor], max_deviation=1)
    assert [(p.kept, p.verdict) for p in kept.properties] == [(False, "holds"), (True, "holds")]
    assert vere_spec.verify(kept.output, cap, floor).verdict == "holds"


def test_input_constraints_and_mixed_atoms_are_repaired(tmp_path):
    model, _, _ = failing_task(tmp_path)
    x = region_points()
    x = x[x[:, 0] + x[:, 1] <= 0.9]
    threshold = float(np.quantile(run(model, x)[:, 0] - x[:, 2], 0.9))
    bad, slab = f"(> (- Y_0 X_2) {threshold!r})", "(assert (<= (+ X_0 X_1) 0.9))"
    result = vere_spec.repair(model, write_property(tmp_path / "p.vnnlib", LOW, HIGH, 3, bad, slab), min_agreement=80)
    assert result.status == "repaired", result.message
    assert (run(result.output, x)[:, 0] - x[:, 2] <= threshold).all()


def test_contradicting_properties_write_nothing_and_keep_the_old_output(tmp_path):
    model, _, _ = failing_task(tmp_path)
    middle = float(np.median(run(model, region_points())[:, 0]))
    props = [
        write_property(tmp_path / f"{i}.vnnlib", LOW, HIGH, 3, f"({op} Y_0 {middle!r})")
        for i, op in enumerate(("<=", ">="))
    ]
    output = tmp_path / "out.onnx"
    output.write_bytes(b"older")
    result = vere_spec.repair(model, props, output=output, max_deviation=np.inf)
    assert (result.status, result.verdict, result.exit_code, result.output) == ("failed", "violated", 1, None)
    assert output.read_bytes() == b"older" and "Try" in result.message


@pytest.mark.parametrize("limit", [{"min_agreement": 100}, {"max_deviation": 1e-9}], ids=str)
def test_a_repair_that_changes_too_much_is_not_written(limit, tmp_path):
    model, prop, _ = failing_task(tmp_path, sizes=(3, 4, 3))
    result = vere_spec.repair(model, prop, method="lp", **limit)
    assert (result.status, result.exit_code) == ("failed", 1)
    assert next(iter(limit)).replace("_", "-") in result.message
    assert not (tmp_path / "net.repaired.onnx").exists()


def test_no_time_means_unknown_and_no_model(tmp_path):
    model, prop, _ = failing_task(tmp_path)
    result = vere_spec.repair(model, prop, timeout=0)
    assert (result.status, result.verdict, result.exit_code, result.output) == ("timeout", "unknown", 3, None)


def test_without_a_proof_the_verdict_is_never_holds(tmp_path):
    model, prop, _ = failing_task(tmp_path)
    result = vere_spec.repair(model, prop, proof=False, min_agreement=80)
    assert result.status == "unproved" and result.output.exists()
    assert (result.verdict, result.exit_code) in (("unknown", 0), ("violated", 1))


def test_without_a_proof_or_time_a_needle_is_not_written_as_it_is(shared, tmp_path):
    model, prop = (shared / "cases" / f"needle.{suffix}" for suffix in ("onnx", "vnnlib"))
    result = vere_spec.repair(model, prop, output=tmp_path / "out.onnx", proof=False, timeout=0)
    assert (result.status, result.exit_code) == ("timeout", 3) and not (tmp_path / "out.onnx").exists()


def test_a_model_that_holds_is_written_unchanged(tmp_path):
    model, _, _ = failing_task(tmp_path)
    result = vere_spec.repair(model, write_property(tmp_path / "p.vnnlib", LOW, HIGH, 3, "(>= Y_0 1000)"))
    assert (result.status, result.verdict, result.drift.deviation) == ("unchanged", "holds", 0)
    assert result.output.read_bytes() == model.read_bytes()


def test_a_region_that_violates_everywhere_needs_consent(tmp_path):
    model, _, _ = failing_task(tmp_path)
    threshold = float(run(model, region_points())[:, 0].max()) + 0.5
    prop = write_property(tmp_path / "p.vnnlib", LOW, HIGH, 3, f"(<= Y_0 {threshold!r})")
    with pytest.raises(InputError, match=r"wrong way round.*--rewrite-region"):
        vere_spec.repair(model, prop)
    assert vere_spec.repair(model, prop, rewrite_region=True, max_deviation=np.inf).status == "repaired"


@pytest.mark.parametrize("layer", [1, 2, -1])
def test_only_the_named_layer_changes(layer, tmp_path):
    model, prop, _ = failing_task(tmp_path)
    result = vere_spec.repair(model, prop, layer=layer, min_agreement=50)
    assert result.status == "repaired", result.message
    assert [change.layer for change in result.changes] == [layer % 4]


def test_the_weights_depend_on_the_seed_and_not_on_the_threads(tmp_path):
    model, prop, _ = failing_task(tmp_path, sizes=(3, 32, 32, 32, 3))
    runs = ({"threads": 1}, {"threads": 3}, {"seed": 1})
    one, three, other = (vere_spec.repair(model, prop, min_agreement=80, **how).output.read_bytes() for how in runs)
    assert one == three != other


@pytest.mark.parametrize("target", ["net.onnx", "prop.vnnlib"])
def test_an_input_is_never_overwritten(target, tmp_path):
    model, prop, _ = failing_task(tmp_path)
    with pytest.raises(InputError, match=target):
        vere_spec.repair(model, prop, output=tmp_path / target)


def test_the_demo_repairs_a_real_violation(tmp_path):
    result = vere_spec.demo(tmp_path)
    assert result.before[0].verdict == "violated" and result.status == "repaired"
    assert result.agreement > 97


def acasxu(shared, network, *properties):
    folder = shared / "benchmarks" / "acasxu"
    paths = [folder / "vnnlib" / f"prop_{number}.vnnlib" for number in properties]
    return folder / "onnx" / f"ACASXU_run2a_{network}_batch_2000.onnx", paths


def test_the_bare_command_keeps_what_it_was_not_told_about(shared, tmp_path):
    model, (prop, domain, *others) = acasxu(shared, "2_4", 2, 7, 1, 3, 4)
    repaired = vere_spec.repair(model, prop, output=tmp_path / "out.onnx").output
    checked = vere_spec.check(model, repaired, prop, keep=others, domain=domain, decision="argmin")
    assert checked.verdict == "holds" and checked.agreement > 99.5


def test_a_plateau_is_repaired_so_that_it_is_easy_to_prove(shared, tmp_path):
    model, (prop,) = acasxu(shared, "1_9", 7)
    result = vere_spec.repair(model, prop, output=tmp_path / "out.onnx", domain=prop, decision="argmin")
    assert result.status == "repaired" and result.agreement > 99.9
    assert vere_spec.verify(result.output, prop).properties[0].branches < 1000


def test_a_needle_that_sampling_misses_is_repaired(shared, tmp_path):
    model, prop = (shared / "cases" / f"needle.{suffix}" for suffix in ("onnx", "vnnlib"))
    result = vere_spec.repair(model, prop, output=tmp_path / "out.onnx")
    assert result.status == "repaired", result.message
