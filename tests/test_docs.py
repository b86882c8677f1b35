"""The commands and Python snippets that the manual shows, run on the demo's files under the names that it uses."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import command
from models import backdoor_samples, run, save_backdoored, save_points

import vere_spec

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    """Clusters and the download of ACAS Xu have tests of their own."""
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == ["vere-spec"] and not {"--scheduler", "acasxu"} & set(words)]


def expected_exit(words):
    """The examples' model violates its property, and only VeRe without the prover's help leaves it so."""
    verifies = words[0] in ("verify", "falsify") or (words[0] == "batch" and "--repair" not in words)
    return int(verifies or "--no-proof" in words)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    vere_spec.demo(folder)
    (folder / "properties").mkdir()
    for source, names in {
        "avoid.onnx": ("model.onnx", "old.onnx"),
        "avoid.repaired.onnx": ("new.onnx",),
        "head_on.vnnlib": ("prop.vnnlib", "property.vnnlib", "other.vnnlib", "properties/a.vnnlib"),
        "airspace.vnnlib": ("box.vnnlib",),
    }.items():
        for name in names:
            shutil.copy(folder / source, folder / name)
    (folder / "instances.csv").write_text("model.onnx,prop.vnnlib,60\n")

    x = rng.uniform([0, -4, -12, -4], [8, 4, 0, 4], (400, 4))
    labels = run(folder / "model.onnx", x).argmax(axis=1)
    for name, count in {"ours": 12, "theirs": 12, "test": 400}.items():
        np.savez(folder / name, x=x[:count], y=labels[:count])
    np.savetxt(folder / "rows.csv", np.column_stack([x, labels]), delimiter=",", header="a,b,c,d,target", comments="")
    bad = np.load(vere_spec.falsify(folder / "model.onnx", folder / "prop.vnnlib", folder / "x.npz", count=100).output)[
        "x"
    ]
    save_points(folder / "clean.npz", *backdoor_samples(0, False))
    save_points(folder / "triggered.npz", *backdoor_samples(1, True))
    np.savez(folder / "mistakes", x=bad[:1], y=[1])
    np.savetxt(folder / "points.csv", bad[:3], delimiter=",")
    return folder


WALKS = [ROOT / "README.md", ROOT / "docs" / "rules.md", ROOT / "docs" / "two-run-repairs.md"]


@pytest.mark.parametrize("page", WALKS, ids=lambda page: page.name)
def test_the_way_from_a_csv_to_a_proof_can_be_walked_in_an_empty_folder(page, in_tmp_path):
    if page is WALKS[2]:  # it goes on from the model that is trained there
        exec(blocks(WALKS[1], "python")[0], {})
    for language, block in re.findall(
        r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    ):
        if language == "python":
            exec(block, {})
        elif language == "rules":
            Path(block.split()[1]).write_text(block, encoding="utf-8")
        for line in re.findall(r"^vere-spec (.*)", block * (language == "sh"), re.MULTILINE):
            done = command(*shlex.split(line, comments=True))
            assert done.exit_code == ("exits with 1" in line), (line, done.output)
    assert len(list(Path().glob("*.repaired.onnx"))) == 1


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in WALKS and (commands(p) or blocks(p, "python"))], ids=lambda page: page.name
)
def test_the_examples_run(page, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path / "work"))
    if page.name == "backdoor.md":
        save_backdoored(Path("model.onnx"))
    for words in commands(page):
        words = [str(name) for word in words for name in (Path().glob(word) if "*" in word else [word])]
        done = command(*words)
        assert done.exit_code == expected_exit(words), (words, done.output)
        assert isinstance(done.exception, SystemExit | None)
        assert done.stdout
    for snippet in blocks(page, "python"):
        exec(snippet, {"vere_spec": vere_spec})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
