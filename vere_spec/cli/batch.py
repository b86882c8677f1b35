"""The commands `batch` and `acasxu`."""

from pathlib import Path
from typing import Any

import click

import vere_spec
from vere_spec.cli.console import run
from vere_spec.cli.options import (
    ARITHMETIC,
    BEHAVIOUR,
    DEVICE,
    GATES,
    LIMITS,
    NO_ATTACK,
    PRINTING,
    REPAIR,
    REPORT,
    SEED,
    flag,
    option,
    output,
)
from vere_spec.cli.program import Argument, Group, command

_FOLDER = output("DIR", "Gets results.csv. Use it again to resume.")
_ROWS = (
    option("--jobs -j", "N", "Worker processes. [default: one for each core]", int),
    option("--scheduler", "ADDRESS", "Run the rows on this Dask cluster.", str),
    option("--timeout", "SECONDS", "For each row. [default: the table's, or 600]", float),
    *(ARITHMETIC, DEVICE, SEED),
    option("--threads", "N", "Cores for each row. [default: 1]", int),
    *(*GATES, REPORT, *PRINTING),
)
_SUITE = (
    _FOLDER,
    option("--networks", "DIR", "The folder with the networks. [default: download]"),
    option("--only", "2_1,2_9", "Run these networks alone.", str),
)


@command(
    Argument("instances", "INSTANCES.csv", "Rows of model,property[,seconds]."),
    _FOLDER,
    flag("--repair", "Repair each row's model, into DIR/repaired."),
    *(NO_ATTACK, *REPAIR, *BEHAVIOUR, *_ROWS),
)
def batch(instances: Path, output: Path, no_attack: bool, **settings: Any) -> None:
    """Verify or repair every row of a VNN-COMP instances.csv.

    \b
    Example:
      vere-spec batch instances.csv -o results --junit junit.xml
    """
    for unused in () if settings["repair"] else (*REPAIR, *BEHAVIOUR):
        if settings.pop(unused.name) not in (unused.to_info_dict()["default"], ()):
            raise click.UsageError(f"{(unused.secondary_opts or unused.opts)[0]} needs --repair")
    if no_attack:
        settings["attack"] = False

    from vere_spec.reports.suite import batch_lines

    run(vere_spec.batch, batch_lines, instances, output, **settings)


@command(*_SUITE, *_ROWS)
def verify(**settings: Any) -> None:
    """Verify the competition's 186 instances.

    \b
    Example:
      vere-spec acasxu verify -o verdicts
    """
    _run_suite("verify", **settings)


@command(*_SUITE, *REPAIR, *LIMITS, *_ROWS)
def repair(**settings: Any) -> None:
    """Repair the 35 faulty networks for all their properties.

    \b
    Example:
      vere-spec acasxu repair -o repairs --only 2_1,2_9
    """
    _run_suite("repair", **settings)


@click.group(cls=Group, commands=[verify, repair])
def acasxu() -> None:
    """Verify or repair the 45 ACAS Xu collision-avoidance networks.

    \b
    Example:
      vere-spec acasxu repair -o repairs --report repairs.html
    """


def _run_suite(task: str, output: Path, **settings: Any) -> None:
    from vere_spec.reports.suite import acasxu_lines

    run(vere_spec.acasxu, acasxu_lines, task, output, **settings)
