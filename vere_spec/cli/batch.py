"""The commands `batch` and `acasxu`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.console import run
from vere_spec.cli.program import Command

Folder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="Gets results.csv. Use it again to resume.")]
Networks = Annotated[Path | None, Option(metavar="DIR", help="The folder with the networks. [default: download]")]
Only = Annotated[str | None, Option(metavar="2_1,2_9", help="Run these networks alone.")]
Jobs = Annotated[int | None, Option("--jobs", "-j", metavar="N", help="Worker processes. [default: one for each core]")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the rows on this Dask cluster.")]
RowTimeout = Annotated[float | None, Option(metavar="SECONDS", help="For each row. [default: the table's, or 600]")]
RowThreads = Annotated[int | None, Option(metavar="N", help="Cores for each row. [default: 1]")]

BATCH: options.Group = {
    "jobs": (Jobs, None),
    "scheduler": (Scheduler, None),
    **options.PROVER,
    "timeout": (RowTimeout, None),
    "threads": (RowThreads, None),
    **options.GATES,
    **options.PAGE,
    **options.PRINTING,
}

acasxu = Typer(no_args_is_help=True)


@acasxu.callback()
def _acasxu() -> None:
    """Verify or repair the 45 ACAS Xu collision-avoidance networks.

    \b
    Example:
      vere-spec acasxu repair -o repairs --report repairs.html
    """


@options.taking(options.REPAIR, options.BEHAVIOUR, BATCH)
def batch(
    instances: Annotated[Path, Argument(metavar="INSTANCES.csv", help="Rows of model,property[,seconds].")],
    output: Folder,
    repair: Annotated[bool, Option("--repair", help="Repair each row's model, into DIR/repaired.")] = False,
    no_attack: options.NoAttack = False,
    **settings: Any,
) -> None:
    """Verify or repair every row of a VNN-COMP instances.csv.

    \b
    Example:
      vere-spec batch instances.csv -o results --junit junit.xml
    """
    for name, (_, default) in () if repair else (options.REPAIR | options.BEHAVIOUR).items():
        if settings.pop(name) != default:
            raise BadParameter(f"--{'no-proof' if name == 'proof' else name.replace('_', '-')} needs --repair")
    if no_attack:
        settings["attack"] = False

    from vere_spec.reports.suite import batch_lines

    run(vere_spec.batch, batch_lines, instances, output, repair=repair, **settings)


@acasxu.command("verify", cls=Command)
@options.taking(BATCH)
def acasxu_verify(output: Folder, networks: Networks = None, only: Only = None, **settings: Any) -> None:
    """Verify the competition's 186 instances.

    \b
    Example:
      vere-spec acasxu verify -o verdicts
    """
    _run_acasxu("verify", output, networks, only=only, **settings)


@acasxu.command("repair", cls=Command)
@options.taking(options.REPAIR, options.LIMITS, BATCH)
def acasxu_repair(output: Folder, networks: Networks = None, only: Only = None, **settings: Any) -> None:
    """Repair the 35 faulty networks for all their properties.

    \b
    Example:
      vere-spec acasxu repair -o repairs --only 2_1,2_9
    """
    _run_acasxu("repair", output, networks, only=only, **settings)


def _run_acasxu(command: str, output: Path, networks: Path | None, **settings: Any) -> None:
    from vere_spec.reports.suite import acasxu_lines

    run(vere_spec.acasxu, acasxu_lines, command, output, networks=networks, **settings)
