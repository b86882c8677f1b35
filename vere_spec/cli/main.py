"""The `vere-spec` program. Each command is a list of parameters for the public function of the same name."""

import re
from typing import Any

import click

import vere_spec
from vere_spec.cli import options
from vere_spec.cli.console import run, say
from vere_spec.cli.options import CERTIFICATE, MODEL, PRINTING, PROPERTIES, REPORT, SEED, choice, flag, option, output
from vere_spec.cli.program import Argument, Command, Group, Program, start


def help_text(summary: str, example: str) -> str:
    return f"{summary}\n\n\b\nExample:\n  vere-spec {example}"


class ApiCommand(Command):
    """Calls a public function, with the command's arguments by position and its options by keyword.

    The first word of `words` names the function. A second word is a subcommand, and becomes the first argument.
    """

    def __init__(self, words: str, summary: str, example: str, *parameters: click.Parameter) -> None:
        self.words = words.split()
        super().__init__(self.words[-1], params=list(parameters), help=help_text(summary, f"{words} {example}"))

    def invoke(self, ctx: Any) -> None:
        settings, arguments = dict(ctx.params), list[Any](self.words[1:])
        for parameter in self.params:
            if isinstance(parameter, Argument):
                value = settings.pop(parameter.name)
                arguments += value if parameter.nargs == -1 else [value]
        if settings.pop("no_attack", False):
            settings["attack"] = False
        run(self.words[0], *arguments, **settings)


class BatchCommand(ApiCommand):
    """Refuses the options of `repair` unless `--repair` is given."""

    def invoke(self, ctx: Any) -> None:
        if not ctx.params["repair"]:
            for unused in (*options.REPAIR, *options.BEHAVIOUR):
                if ctx.params.pop(unused.name) not in (unused.to_info_dict()["default"], ()):
                    raise click.UsageError(f"{(unused.secondary_opts or unused.opts)[0]} needs --repair", ctx)
        super().invoke(ctx)


class PatchCommand(ApiCommand):
    """Reads `--split 2 4` as `--split 2 --split 4`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            continues = expanded[-2:-1] == ["--split"] and re.fullmatch(r"-?\d+", argument)
            expanded += ["--split", argument] if continues else [argument]
        return super().parse_args(ctx, expanded)


demo = ApiCommand(
    "demo",
    "Repair and prove a small collision-avoidance network.",
    "-o playground --report demo.html",
    option("--output -o folder", "DIR", "Where its files go. [default: a temporary folder]"),
    *(REPORT, *PRINTING),
)
verify = ApiCommand(
    "verify",
    "Prove each property, or find a counterexample.",
    "model.onnx loans.rules prop.vnnlib",
    MODEL,
    PROPERTIES,
    option("--result", "FILE", "Write the answer in the VNN-COMP format."),
    option(
        "--shares", "SECONDS", "Count who is treated fairly for so long. [default: 3, or a --timeout's rest]", float
    ),
    *(options.NO_ATTACK, *options.PROVER, CERTIFICATE, *options.CI_REPORTS, REPORT, *PRINTING),
)
falsify = ApiCommand(
    "falsify",
    "Collect many distinct, well-spread counterexamples.",
    "model.onnx prop.vnnlib -o bad.npz -n 5000",
    MODEL,
    Argument("prop", "PROP", "A rule file or a VNN-LIB file."),
    output("FILE.npz", "Gets the arrays x and outputs."),
    option("--count -n", "COUNT", "How many to collect.", int, 1000),
    *(options.TIMEOUT, options.DEVICE, SEED, options.THREADS, *PRINTING),
)
repair = ApiCommand(
    "repair",
    "Change the weights until the properties are proved.",
    "model.onnx prop.vnnlib --keep other.vnnlib",
    MODEL,
    PROPERTIES,
    output("OUT.onnx", "[default: MODEL.repaired.onnx]", required=False),
    *(*options.REPAIR, *options.BEHAVIOUR, *options.PROVER, CERTIFICATE, REPORT, *PRINTING),
)
check = ApiCommand(
    "check",
    "Prove a repaired model, and measure what it changed.",
    "old.onnx new.onnx prop.vnnlib --min-agreement 99",
    Argument("original", "ORIGINAL", "The model before the repair."),
    Argument("repaired", "REPAIRED", "The model after it, from any tool."),
    PROPERTIES,
    option("--counterexamples", "FILE", "The repair's own, for the RSR."),
    *(*options.BEHAVIOUR, *options.PROVER, CERTIFICATE, REPORT, *PRINTING),
)
export = ApiCommand(
    "export",
    "Write each rule of a rule file as VNN-LIB, for other tools.",
    "loans.rules model.onnx -o vnnlib",
    Argument("rules", "RULES", "A .rules file."),
    MODEL,
    output("DIR", "Gets NAME.vnnlib for each rule."),
    options.JSON,
)
logits = ApiCommand(
    "logits",
    "Cut off a last Softmax or Sigmoid, for --certificate.",
    "model.onnx -o logits.onnx",
    MODEL,
    output("OUT.onnx", "The model of the logits."),
    options.JSON,
)
batch = BatchCommand(
    "batch",
    "Verify or repair every row of a VNN-COMP instances.csv.",
    "instances.csv -o results --junit junit.xml",
    Argument("instances", "INSTANCES.csv", "Rows of model,property[,seconds]."),
    options.RESULTS_FOLDER,
    flag("--repair", "Repair each row's model, into DIR/repaired."),
    *(options.NO_ATTACK, *options.REPAIR, *options.BEHAVIOUR, *options.BATCH),
)
acasxu_verify = ApiCommand(
    "acasxu verify", "Verify the competition's 186 instances.", "-o verdicts", *options.ACAS_XU, *options.BATCH
)
acasxu_repair = ApiCommand(
    "acasxu repair",
    "Repair the 35 faulty networks for all their properties.",
    "-o repairs --only 2_1,2_9",
    *(*options.ACAS_XU, *options.REPAIR, *options.LIMITS, *options.BATCH),
)
acasxu = Group(
    "acasxu",
    [acasxu_verify, acasxu_repair],
    help=help_text(
        "Verify or repair the 45 ACAS Xu collision-avoidance networks.",
        "acasxu repair -o repairs --report repairs.html",
    ),
)
patch = PatchCommand(
    "patch",
    "Make the smallest change of weights that fixes given points.",
    "model.onnx mistakes.npz -o patched.onnx --norm l1",
    MODEL,
    Argument("points", "POINTS", "The inputs to fix: .npz, .npy or CSV; labels in y."),
    Argument("prop", "[PROP]", "Instead of labels: rules, or the bad case to avoid."),
    output("OUT.onnx", "The patched model."),
    options.NORM,
    option("--margin", "M", "0 gives the exact minimum. [default: just survives rounding]", float),
    options.LAYER,
    option("--split", "L...", "Change these hidden layers as well as the last (3M-DNN).", int, multiple=True),
    choice("--strategy", "greedy|random|mcts|exhaustive", "How --split searches its grid.", "greedy"),
    option("--step", "S", "The grid's spacing. [default: from the model]", float),
    option("--reach", "N", "The grid's steps on each side of zero.", int, 12),
    option("--keep-points", "FILE", "Inputs that must keep their decision."),
    option("--data", "FILE", "Other rows, on which to report what changed."),
    *options.COLUMNS,
    flag("--biases", "Let biases change too."),
    choice("--decision", "argmin|argmax|sign", "Which output wins. [default: argmax; with PROP, keep both]"),
    option("--tolerance", "D", "y holds outputs, not labels: meet them, and kept ones, to within D.", float),
    option("--timeout", "SECONDS", "Take the best so far after this long. [default: search for 10 s more]", float),
    *(SEED, *PRINTING),
)
watermark = ApiCommand(
    "watermark",
    "Measure how large a change of weights watermarks withstand.",
    "model.onnx marks.npz --together 10 --data test.npz",
    MODEL,
    Argument("marks", "MARKS.npz...", "Sets of marks, compared side by side."),
    options.NORM,
    option("--together", "K", "Also remove the K cheapest marks at once.", int),
    option("--data", "FILE", "Labelled points, to measure the accuracy lost."),
    *options.COLUMNS,
    choice("--decision", "argmin|argmax", "Which output wins.", "argmax"),
    option("--timeout", "SECONDS", "Give up after this long.", float),
    *PRINTING,
)
backdoor = ApiCommand(
    "backdoor",
    "Remove a classifier's backdoor. The result is measured, not proved.",
    "model.onnx --clean a.npz --poisoned b.npz -o fixed.onnx",
    MODEL,
    option("--clean", "FILE", "Samples without the trigger: .npz or CSV, labels in y.", required=True),
    option("--poisoned", "FILE", "Samples with the trigger, and their true labels.", required=True),
    output("OUT.onnx", "The model without the backdoor."),
    option("--target", "CLASS", "Where the trigger leads. [default: the commonest wrong class]", int),
    option("--test-clean", "FILE", "Others to measure on. [default: hold out a fifth]"),
    option("--test-poisoned", "FILE", "Others to measure on. [default: hold out a fifth]"),
    *options.COLUMNS,
    options.LAYER,
    option("--intervals", "K", "The parts that a neuron's range is bounded in.", int, 8),
    choice("--rule", "ideal|highest", "Move a neuron just far enough, or to where it helps most.", "ideal"),
    option("--max-attack-success", "PERCENT", "Fail if more attacks still succeed.", float, 10.0),
    option("--max-accuracy-loss", "POINTS", "Fail if more accuracy is lost.", float, 5.0),
    option("--min-agreement", "PERCENT", "Of the clean samples that were right. [default: 100 - POINTS]", float),
    option("--min-class-agreement", "PERCENT", "The same in each class. [default: 85]", float),
    option("--timeout", "SECONDS", "Take the best so far after this long.", float),
    *(SEED, REPORT, *PRINTING),
)


@click.command("compile", help=help_text("Compile all of the prover now, not each part on first use.", "compile"))
def compile_prover() -> None:
    from vere_spec.bounds.compiled.native import KINDS, load_search
    from vere_spec.budget import Budget

    load_search(Budget(progress=lambda step, _: say(step)), *KINDS)


@click.group(
    cls=Program,
    commands=[
        *(demo, verify, falsify, repair, check, export, logits),
        *(batch, acasxu, patch, watermark, backdoor, compile_prover),
    ],
)
@click.version_option(vere_spec.__version__, message="vere-spec %(version)s", help="Print the version.")
def app() -> None:
    """Check an ONNX network against rules or VNN-LIB properties, repair its weights, and prove the repair.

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
