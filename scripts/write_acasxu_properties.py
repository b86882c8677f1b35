"""Write the ten ACAS Xu properties and the operating domain as VNN-LIB, from their physical units.

The properties are those of Katz et al., "Reluplex" (CAV 2017), with the limits that VNN-COMP uses for them.
Usage: python scripts/write_acasxu_properties.py [FOLDER]
"""

import math
import sys
from pathlib import Path

from vere_spec.reports.labels import ACAS_XU, Quantity

INPUTS = dict(zip(("rho", "theta", "psi", "v_own", "v_int"), ACAS_XU.inputs, strict=True))
SCORE = Quantity("score", "", 7.5188840201005975, 373.94992)
ADVISORIES = ACAS_XU.decisions
CLEAR, WEAK_LEFT, WEAK_RIGHT, STRONG_LEFT, STRONG_RIGHT = EVERY = range(5)
PI = 3.141592  # as properties 5 to 10 round it

Box = dict[str, tuple[float, float]]
Clauses = list[list[str]]
DOMAIN: Box = {"rho": (0, 60760), "theta": (-PI, PI), "psi": (-PI, PI), "v_own": (100, 1200), "v_int": (0, 1200)}


def box(**limits: tuple[float, float]) -> Box:
    return DOMAIN | limits


def below(advisory: int, others: list[int] | range) -> list[str]:
    return [f"(<= Y_{advisory} Y_{other})" for other in others if other != advisory]


def above(advisory: int) -> list[str]:
    return [f"(<= Y_{other} Y_{advisory})" for other in EVERY if other != advisory]


def not_advised(advisory: int) -> Clauses:
    return [[atom] for atom in above(advisory)]


ANY_ANGLE = (-math.pi, math.pi)
DISTANT_AND_SLOW = box(rho=(55947.691, 60760), theta=ANY_ANGLE, psi=ANY_ANGLE, v_own=(1145, 1200), v_int=(0, 60))
JUST_AHEAD = box(rho=(1500, 1800), theta=(-0.06, 0.06))

PROPERTIES: dict[int, tuple[str, list[Box], Clauses]] = {
    1: (
        "With a distant, slow intruder, clear of conflict scores under 1500.",
        [DISTANT_AND_SLOW],
        [[f"(>= Y_{CLEAR} {SCORE.normalised(1500)})"]],
    ),
    2: ("With a distant, slow intruder, clear of conflict never scores highest.", [DISTANT_AND_SLOW], [above(CLEAR)]),
    3: (
        "With an intruder just ahead and approaching, clear of conflict is not advised.",
        [JUST_AHEAD | {"psi": (3.1, math.pi), "v_own": (980, 1200), "v_int": (960, 1200)}],
        [below(CLEAR, EVERY)],
    ),
    4: (
        "With a slower intruder just ahead on the same heading, clear of conflict is not advised.",
        [JUST_AHEAD | {"psi": (0, 0), "v_own": (1000, 1200), "v_int": (700, 800)}],
        [below(CLEAR, EVERY)],
    ),
    5: (
        "With a near intruder approaching from the left, strong right is advised.",
        [box(rho=(250, 400), theta=(0.2, 0.4), psi=(-PI, -PI + 0.005), v_own=(100, 400), v_int=(0, 400))],
        not_advised(STRONG_RIGHT),
    ),
    6: (
        "With an intruder far off to either side, clear of conflict is advised.",
        [box(rho=(12000, 62000), theta=side, psi=(-PI, -PI + 0.005)) for side in ((0.7, PI), (-PI, -0.7))],
        not_advised(CLEAR),
    ),
    7: (
        "No strong turn is ever advised.",
        [DOMAIN],
        [below(turn, [CLEAR, WEAK_LEFT, WEAK_RIGHT]) for turn in (STRONG_LEFT, STRONG_RIGHT)],
    ),
    8: (
        "With a fast intruder behind on the right, clear of conflict or weak left is advised.",
        [box(theta=(-PI, -0.75 * PI), psi=(-0.1, 0.1), v_own=(600, 1200), v_int=(600, 1200))],
        [below(turn, [CLEAR, WEAK_LEFT]) for turn in (WEAK_RIGHT, STRONG_LEFT, STRONG_RIGHT)],
    ),
    9: (
        "With a slow intruder approaching from the right, strong left is advised.",
        [box(rho=(2000, 7000), theta=(-0.4, -0.14), psi=(-PI, -PI + 0.01), v_own=(100, 150), v_int=(0, 150))],
        not_advised(STRONG_LEFT),
    ),
    10: (
        "With a distant intruder on the left, clear of conflict is advised.",
        [box(rho=(36000, 60760), theta=(0.7, PI), psi=(-PI, -PI + 0.01), v_own=(900, 1200), v_int=(600, 1200))],
        not_advised(CLEAR),
    ),
}


def bounds(limits: Box) -> list[str]:
    lines = []
    for index, (key, quantity) in enumerate(INPUTS.items()):
        low, high = limits[key]
        lower, upper = (round(quantity.normalised(end), 9) for end in (low, high))
        lines.append(f"(>= X_{index} {lower}) (<= X_{index} {upper}) ; {low:.8g} to {high:.8g} {quantity.unit}")
    return lines


def assertion(branches: list[list[str]]) -> str:
    if len(branches) == 1:
        return "(assert (and\n" + "".join(f"  {line}\n" for line in branches[0]) + "))\n"
    blocks = ("  (and\n" + "".join(f"    {line}\n" for line in lines) + "  )\n" for lines in branches)
    return "(assert (or\n" + "".join(blocks) + "))\n"


def document(title: str, boxes: list[Box], clauses: Clauses) -> str:
    sections = [
        f"; {title}\n; Written by scripts/write_acasxu_properties.py. Numbers are normalised.\n",
        "".join(
            f"(declare-const X_{index} Real) ; {quantity.name}\n" for index, quantity in enumerate(INPUTS.values())
        ),
        "".join(f"(declare-const Y_{index} Real) ; {advisory}\n" for index, advisory in enumerate(ADVISORIES)),
        assertion([bounds(limits) for limits in boxes]),
    ]
    if clauses:
        sections.append("; The bad case. The advisory is the output with the lowest score.\n" + assertion(clauses))
    return "\n".join(sections)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "domain.vnnlib").write_text(document("The operating domain of ACAS Xu.", [DOMAIN], []))
    for number, (claim, boxes, clauses) in PROPERTIES.items():
        (folder / f"prop_{number}.vnnlib").write_text(document(f"ACAS Xu property {number}. {claim}", boxes, clauses))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1] / "specs" / "acasxu")
