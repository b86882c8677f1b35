import runpy
from pathlib import Path

import pytest
from properties import meaning

from vere_spec.spec.vnnlib import read_domain, read_property

ROOT = Path(__file__).resolve().parents[1]


def test_shipped_acasxu_files_are_the_scripts_output(tmp_path):
    runpy.run_path(str(ROOT / "scripts/write_acasxu_properties.py"))["main"](tmp_path)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {path.name: path.read_text() for path in (ROOT / "specs/acasxu").iterdir()}
    [domain], [seventh] = read_domain(tmp_path / "domain.vnnlib"), read_domain(tmp_path / "prop_7.vnnlib")
    assert (domain.lower == seventh.lower).all() and (domain.upper == seventh.upper).all()


@pytest.mark.parametrize("name", [f"prop_{number}.vnnlib" for number in range(1, 11)])
def test_acasxu_properties_mean_what_the_competitions_do(shared, name):
    ours, theirs = (
        read_property(folder / name) for folder in (ROOT / "specs/acasxu", shared / "benchmarks/acasxu/vnnlib")
    )
    assert meaning(ours) == meaning(theirs)
