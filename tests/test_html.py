"""What the HTML report says, and that it never costs a file or a result."""

import base64
import gzip
import hashlib
import html
import io
import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from commands import command, write_table
from models import (
    backdoor_samples,
    save_backdoored,
    save_dense,
    save_graph,
    save_points,
    save_toy,
    save_toy_with_side_file,
)
from PIL import Image
from properties import write_property, write_threshold

import vere_spec
from vere_spec.api.inputs import load
from vere_spec.reports import drawing, labels, page, slices
from vere_spec.reports.calls import Call
from vere_spec.reports.pictures import MAX_PICTURED
from vere_spec.reports.text import NO_PICTURES
from vere_spec.suites import acasxu, batch
from vere_spec.suites.jobs import BatchResult

LOOSE = {"decision": "none", "max_deviation": 10}

pytestmark = pytest.mark.usefixtures("toys")


def read(path):
    """The page's verdict, its text and its pictures."""
    source = path.read_text(encoding="utf-8")
    body = source[source.index("<body>") :]
    pictures = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', body)]
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
    return re.search("<h1>(.*)</h1>", body)[1], text, pictures


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def redness(picture):
    red, green, blue = np.moveaxis(np.asarray(picture.convert("RGB"), int), 2, 0)
    return ((red > green + 40) & (abs(green - blue) < 30)).mean()


def test_a_repair_is_recorded_in_full(tmp_path):
    result = vere_spec.demo("demo", report="page.html")
    word, text, pictures = read(tmp_path / "page.html")
    assert word == "repaired" and len(pictures) == 3
    assert text.index("Repaired model") < text.index("RSR") < text.index("Weights changed") < text.index("Record")
    assert f"of {result.safety.generalization.samples:,} fresh counterexamples" in text
    assert all(digest(file) in text for file in (tmp_path / "demo").iterdir())
    assert all(change.name in text for change in result.changes)
    assert "vere_spec.demo('demo')" in text and "Seed 0" in text and f"vere-spec {vere_spec.__version__}" in text
    width, height = pictures[0].size
    before, after = (pictures[0].crop((left, 0, left + width * 0.45, height * 0.8)) for left in (0, width * 0.55))
    assert redness(before) > 0.02 and redness(after) == 0


def test_the_command_and_side_files_are_recorded(tmp_path, monkeypatch):
    save_toy_with_side_file(tmp_path / "my toy.onnx")
    words = ["check", "my toy.onnx", "toy.onnx", "unsafe.vnnlib", "--keep", "safe.vnnlib", "--seed", "7"]
    monkeypatch.setattr(sys, "argv", ["vere-spec", *words])
    assert command(*words, "--report", "page.html").exit_code == 1
    word, text, _ = read(tmp_path / "page.html")
    assert word == "missed" and "vere-spec check 'my toy.onnx' toy.onnx" in text and "Seed 7" in text
    assert digest(tmp_path / "my toy.onnx.data") in text and "found for the repaired model" in text
    assert "safe.vnnlib (kept) no violation is known holds" in text


def test_a_failed_repair_claims_nothing(tmp_path):
    (tmp_path / "out.onnx").write_text("an earlier file")
    result = vere_spec.repair("toy.onnx", "unsafe.vnnlib", output="out.onnx", max_deviation=0, report="page.html")
    word, text, pictures = read(tmp_path / "page.html")
    assert word == result.status == "failed" and result.message in text and len(pictures) == 2
    assert "none was written" in text and "rejected repair" in text and digest(tmp_path / "out.onnx") not in text


def test_only_a_proof_is_green(tmp_path):
    vere_spec.repair("toy.onnx", "unsafe.vnnlib", proof=False, report="page.html", **LOOSE)
    assert read(tmp_path / "page.html")[0] == "unproved"
    assert '<header class="yellow">' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("inputs", "outputs", "upper", "decision"),
    [(1, 1, 1, None), (1, 2, 1, None), (3, 1, 1, None), (2, 2, 0, None), (784, 12, 1, "argmax"), (784, 1, 1, None)],
)
def test_every_shape_of_model_has_pictures(tmp_path, inputs, outputs, upper, decision):
    weights = np.random.default_rng(0).uniform(0, 1 / inputs, (outputs, inputs))
    for name, bias in (("old.onnx", 1), ("new.onnx", -1)):
        save_dense(tmp_path / name, [(weights, bias * np.eye(outputs)[0])])
    write_property(tmp_path / "p.vnnlib", [0] * inputs, [upper] * inputs, outputs, "(>= Y_0 1)")
    vere_spec.check("old.onnx", "new.onnx", "p.vnnlib", decision=decision, report="page.html")
    _, text, pictures = read(tmp_path / "page.html")
    assert len(pictures) == 3 and "could not" not in text
    assert (tmp_path / "page.html").stat().st_size < 200_000


def test_a_graph_that_cannot_be_bounded(tmp_path):
    save_graph(tmp_path / "odd.onnx", [("Hardmax", [], {})], [2])
    result = vere_spec.verify("odd.onnx", "safe.vnnlib", "unsafe.vnnlib", report="page.html")
    word, text, pictures = read(tmp_path / "page.html")
    assert [prop.verdict for prop in result.properties] == ["unknown", "violated"]
    assert word == "violated" and result.properties[0].reason in text and len(pictures) == 2


def test_the_slice_goes_through_the_worst_point(tmp_path):
    save_dense(tmp_path / "sum.onnx", [([[0.1, 3, 0, 2]], [0])])
    model, (prop,) = load("sum.onnx", [write_property(tmp_path / "p.vnnlib", [0] * 4, [1] * 4, 1, "(>= Y_0 4)")])
    centre = slices.worst_point(model, prop, [0, 1, 0, 0.5], np.random.default_rng(0))
    plane = slices.make_slice([model], prop, centre, model, ())
    across, up = np.meshgrid(*plane.ticks)
    inside = (across >= 0) & (across <= 1) & (up >= 0) & (up <= 1)
    assert centre.violates and centre.margin == pytest.approx(-1.1, abs=1e-5) and plane.axes == (1, 3)
    assert (plane.inside == inside).all()
    assert (plane.violating[0] == inside & (0.1 + 3 * across + 2 * up >= 4)).mean() > 0.9999


def test_acas_xu_is_known_by_its_bytes(tmp_path, shared):
    networks = shared / "benchmarks" / "acasxu"
    (source,) = networks.glob("onnx/*_2_1_*")
    content = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    (tmp_path / "renamed.onnx.gz").write_bytes(gzip.compress(content))
    assert labels.labels_of(tmp_path / "renamed.onnx.gz") is labels.ACAS_XU
    assert labels.labels_of(save_toy(tmp_path / "ACASXU_run2a_2_1_batch_2000.onnx")) == labels.Labels()
    (region,) = load(source, [acasxu.spec(2)])[1][0].regions
    lowest = [quantity.physical(x) for quantity, x in zip(labels.ACAS_XU.inputs, region.lower, strict=True)]
    assert lowest == pytest.approx([55947.691, -np.pi, -np.pi, 1145, 0], abs=1e-3)

    vere_spec.acasxu("verify", "out", networks=networks, only="2_1", jobs=1, report="page.html")
    word, text, pictures = read(tmp_path / "page.html")
    assert word == "violated" and len(pictures) == 2 and "ft/s" in text and "the lowest output" in text
    assert digest(source) in text and "run2a_2_2" not in text


def test_a_backdoor(tmp_path):
    files = [
        save_points(tmp_path / f"{name}.npz", *backdoor_samples(seed, seed))
        for seed, name in enumerate(("clean", "poisoned"))
    ]
    result = vere_spec.backdoor(save_backdoored(tmp_path / "model.onnx"), *files, "out.onnx", report="page.html")
    word, text, pictures = read(tmp_path / "page.html")
    assert word == "removed" and "not proved" in text and len(pictures) == 4
    assert f"Attack success 100.00% 0.00% {result.attack_samples} triggered" in text
    assert all(digest(file) in text for file in (*files, tmp_path / "out.onnx"))


def test_a_batch_of_repairs(tmp_path):
    table = write_table(tmp_path, "toy.onnx unsafe.vnnlib", "toy.onnx safe.vnnlib", "gone.onnx safe.vnnlib")
    result = vere_spec.batch(table, "out", repair=True, jobs=1, report="out/page.html", **LOOSE)
    word, text, pictures = read(tmp_path / "out" / "page.html")
    assert word == "error" and "gone.onnx: no such file" in text and len(pictures) == 3
    assert f"100.00% of {result.rows[0].shares[0].samples:,}" in text
    assert all(digest(tmp_path / "out" / name) in text for name in ("results.csv", result.rows[0].repaired))


def test_a_thousand_rows_stay_small(tmp_path):
    (row,) = vere_spec.batch(write_table(tmp_path, "toy.onnx unsafe.vnnlib"), "out", jobs=1).rows
    rows = [replace(row, vnnlib=write_threshold(tmp_path / f"p{i}.vnnlib", 0.99).name) for i in range(1000)]
    table = write_table(tmp_path, *((row.onnx, row.vnnlib) for row in rows))
    result = BatchResult.of(rows, "verify", tmp_path / "out", 0, 1.0, "")
    page.write_page(tmp_path / "page.html", Call.of(batch.batch, (table, "out"), {}, ""), result, {})
    _, text, pictures = read(tmp_path / "page.html")
    assert len(pictures) == 2 * MAX_PICTURED and text.count("p999.vnnlib") == 2
    assert (tmp_path / "page.html").stat().st_size < 600_000


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ("link.html", "would overwrite"),
        ("out.html", "would overwrite"),
        ("toy.onnx/page.html", "cannot be written"),
        ("safe.vnnlib", "must end in .html"),
    ],
)
def test_a_bad_path_is_refused_before_the_work(tmp_path, report, message):
    (tmp_path / "link.html").symlink_to("toy.onnx")
    before = {file: digest(file) for file in tmp_path.iterdir()}
    with pytest.raises(vere_spec.InputError, match=message):
        vere_spec.repair("toy.onnx", "unsafe.vnnlib", output="out.html", report=report, **LOOSE)
    assert {file: digest(file) for file in tmp_path.iterdir()} == before


def test_an_error_replaces_an_earlier_pass(tmp_path):
    (tmp_path / "page.html").write_text("<h1>holds</h1>")
    assert command("repair", "toy.onnx", "gone.vnnlib", "--report", "page.html").exit_code == 2
    word, text, _ = read(tmp_path / "page.html")
    assert word == "error" and "gone.vnnlib: no such file" in text


def test_an_input_that_changes_is_flagged(tmp_path):
    original = digest(tmp_path / "safe.vnnlib")

    def swap(step, _):
        write_threshold(tmp_path / "safe.vnnlib", 3)

    vere_spec.verify("toy.onnx", tmp_path.glob("safe.*"), progress=swap, report="page.html")
    _, text, pictures = read(tmp_path / "page.html")
    assert "changed during the run" in text and original in text and not pictures


def test_a_failure_to_draw_or_write_loses_no_repair(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "render", lambda *_, **__: 1 / 0)
    assert vere_spec.repair("toy.onnx", "unsafe.vnnlib", report="page.html", **LOOSE).status == "repaired"
    assert "could not be drawn: division by zero" in read(tmp_path / "page.html")[1]

    def block(step, _):
        (tmp_path / "late.html").mkdir(exist_ok=True)

    with pytest.warns(RuntimeWarning, match="late.html"):
        result = vere_spec.repair(
            "toy.onnx", "unsafe.vnnlib", output="b.onnx", progress=block, report="late.html", **LOOSE
        )
    assert result.status == "repaired" and result.output.is_file()

    monkeypatch.setattr(page, "write_page", lambda *_: 1 / 0)
    printed = json.loads(command("verify", "toy.onnx", "safe.vnnlib", "--report", "page.html", "--json").stdout)
    assert (printed["verdict"], printed["exit_code"]) == ("holds", 2) and "report" in printed["error"]


def test_without_matplotlib_the_page_has_no_pictures(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    ran = command("verify", "toy.onnx", "unsafe.vnnlib", "--report", "page.html")
    word, text, pictures = read(tmp_path / "page.html")
    assert (ran.exit_code, ran.stderr) == (1, NO_PICTURES + "\n")
    assert word == "violated" and NO_PICTURES in text and not pictures
