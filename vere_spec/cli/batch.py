"""The commands `batch` and `acasxu`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, Typer

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.gates import run_gate
from vere_spec.errors import InputError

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
    **options.PRINTING,
}

acasxu = Typer(no_args_is_help=True, help="Verify or repair the 45 ACAS Xu collision-avoidance networks.")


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

    from vere_spec.api.inputs import as_paths
    from vere_spec.reports.suite import batch_lines
    from vere_spec.suites.instances import listed_files

    def inputs() -> list[Path]:
        with suppress(InputError):  # the batch says what is wrong with its table
            return [*listed_files(instances), *as_paths(*map(settings.get, ("keep", "domain", "data")))]
        return [instances]

    _run(vere_spec.batch, instances, output, batch_lines, inputs, repair=repair, **settings)


@acasxu.command("verify")
@options.taking(BATCH)
def acasxu_verify(output: Folder, networks: Networks = None, only: Only = None, **settings: Any) -> None:
    """Verify the competition's 186 instances.

    \b
    Example:
      vere-spec acasxu verify -o verdicts
    """
    _run_acasxu("verify", output, networks, only=only, **settings)


@acasxu.command("repair")
@options.taking(options.REPAIR, options.LIMITS, BATCH)
def acasxu_repair(output: Folder, networks: Networks = None, only: Only = None, **settings: Any) -> None:
    """Repair the 35 faulty networks, each for all the properties that apply to it.

    \b
    Example:
      vere-spec acasxu repair -o repairs --only 2_1,2_9
    """
    _run_acasxu("repair", output, networks, only=only, **settings)


def _run_acasxu(command: str, output: Path, networks: Path | None, **settings: Any) -> None:
    from vere_spec.reports.suite import acasxu_lines
    from vere_spec.suites.collision import SPECS

    def inputs() -> list[Path]:
        given = [*networks.glob("ACASXU_*"), *networks.glob("onnx/ACASXU_*")] if networks else []
        return [*SPECS.iterdir(), *given]

    _run(vere_spec.acasxu, command, output, acasxu_lines, inputs, networks=networks, **settings)


def _run(
    function: Callable[..., Any],
    subject: object,
    output: Path,
    render: Callable[[Any], Iterable[Any]],
    inputs: Callable[[], list[Path]],
    *,
    as_json: bool,
    quiet: bool,
    **settings: Any,
) -> None:
    from vere_spec.suites.ledger import RESULTS, STATE

    reports = {name: settings.pop(name) for name in options.GATES}
    run_gate(
        lambda progress: function(subject, output, progress=progress, **settings),
        render,
        reports,
        lambda: [*inputs(), output / RESULTS, output / STATE],
        as_json,
        quiet,
    )
