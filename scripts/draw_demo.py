"""Draw the README's picture: a slice of the demo's network, before and after its repair.

Usage: python scripts/draw_demo.py [FILE.png]
"""

import sys
import tempfile
from pathlib import Path

import vere_spec
from vere_spec.files.writing import write_atomically
from vere_spec.reports.calls import Call
from vere_spec.reports.pictures import sections


def main(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (section,) = sections(Call("demo", {}, "").as_repair_in(Path(folder)), result := vere_spec.demo(folder))
    if result.status != "repaired" or section.failure:
        sys.exit(section.failure or result.message)
    write_atomically(path, section.pictures[0].png)
    print(section.pictures[0].caption)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1] / "docs" / "images" / "demo.png")
