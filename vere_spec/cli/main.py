"""The `vere-spec` command."""

import click

import vere_spec
from vere_spec.cli.backdoor import backdoor
from vere_spec.cli.batch import acasxu, batch
from vere_spec.cli.patch import patch, watermark
from vere_spec.cli.program import Program, start
from vere_spec.cli.repair import check, demo, repair
from vere_spec.cli.verify import falsify, verify


@click.group(cls=Program, commands=[demo, verify, falsify, repair, check, batch, acasxu, patch, watermark, backdoor])
@click.version_option(vere_spec.__version__, message="vere-spec %(version)s", help="Print the version.")
def app() -> None:
    """Check an ONNX network against VNN-LIB properties, repair its weights, and prove the repair.

    \b
    Exit codes: 0 proved or written, 1 violated or failed, 2 bad input,
    3 unknown, 4 a fault in vere-spec.

    \b
    Examples:
      vere-spec demo
      vere-spec repair model.onnx prop.vnnlib --report report.html
    """


def main() -> None:
    start(app, "vere-spec")
