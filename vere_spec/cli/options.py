"""Helpers that declare options, and the arguments and options that several commands share."""

from pathlib import Path
from typing import Any

from click import Choice, Option

from vere_spec.budget import DEFAULT_TIMEOUT
from vere_spec.cli.program import Argument


def option(names: str, metavar: str, text: str, kind: Any = Path, default: Any = None, **more: Any) -> Option:
    """`names` lists the flags, optionally followed by the name of the keyword argument that the option sets."""
    more |= {} if default is None else {"default": default, "show_default": True}
    return Option(names.split(), metavar=metavar, help=text, type=kind, **more)


def choice(name: str, choices: str, text: str, default: str | None = None) -> Option:
    return option(name, choices, text, Choice(choices.split("|")), default)


def flag(names: str, text: str, **more: Any) -> Option:
    return Option(names.split(), is_flag=True, help=text, **more)


def output(metavar: str, text: str, required: bool = True) -> Option:
    return option("--output -o", metavar, text, required=required)


MODEL = Argument("model", "MODEL", "An .onnx, .onnx.gz or .nnet file.")
PROPERTIES = Argument("properties", "PROP...", "Rule files (.rules), or VNN-LIB files of the bad case.")

TIMEOUT = option("--timeout", "SECONDS", "Give up after this long; inf for never.", float, DEFAULT_TIMEOUT)
ARITHMETIC = choice("--arithmetic", "float|real", "float also covers the model's rounding; real does not.", "float")
DEVICE = choice("--device", "cpu|cuda", "Where large networks are bounded.", "cpu")
SEED = option("--seed", "N", "The same seed gives the same result.", int, 0)
THREADS = option("--threads", "N", "Cores to use. [default: all]", int)
NO_ATTACK = flag("--no-attack", "Switch the falsifier off, to test the prover.")
NORM = choice("--norm", "linf|l1", "How a change in weights is measured.", "linf")
LAYER = option("--layer", "L", "The layer to change: 1 is the first with weights, -1 the last.", int)
REPORT = option("--report", "FILE.html", "Write a page with the verdict, figures and pictures.")
CERTIFICATE = option("--certificate", "FILE", "If all holds, write the proofs for vere-spec-audit.")

PROVER = TIMEOUT, ARITHMETIC, DEVICE, SEED, THREADS
REPAIR = (
    choice(
        "--method",
        "auto|vere|lp|guard",
        "auto: least change in behaviour; vere: neuron by neuron; lp: least change in the last weights; "
        "guard: add nodes that replace unsafe outputs.",
        "auto",
    ),
    NORM,
    LAYER,
    option("--samples", "N", "Counterexamples to learn from, and fresh ones to test on.", int),
    flag("--proof/--no-proof", "--no-proof writes the best model without proving it.", default=True),
    flag("--rewrite-region", "Repair even where every point violates."),
)
LIMITS = (
    option("--min-agreement", "PERCENT", "Decisions to keep; 0 for no limits. [default: 95; guessed 97]", float),
    option("--min-class-agreement", "PERCENT", "The same in each class. [default: 85; guessed 90]", float),
    option("--max-deviation", "D", "Of any output, over its spread. [default: 0.12; guessed 0.08]", float),
    option("--max-accuracy-loss", "POINTS", "On labelled --data. [default: 3]", float),
)
COLUMNS = (
    option("--label-column", "COLUMN", "A CSV's labels, by name or number; repeatable.", str, multiple=True),
    option(
        "--skip-column", "COLUMN", "A CSV's column that is no input, such as an id; repeatable.", str, multiple=True
    ),
)
BEHAVIOUR = (
    option("--keep", "PROP", "Another property that must hold afterwards; repeatable.", multiple=True),
    option("--domain", "BOX", "The inputs on which behaviour is kept: VNN-LIB, or a rule file's."),
    option("--data", "FILE", "Points on which behaviour is kept: .npz, .npy or CSV. [default: a rule file's]"),
    *COLUMNS,
    choice("--decision", "argmin|argmax|sign|none", "How the outputs are used. [default: from the evidence]"),
    *LIMITS,
)
CI_REPORTS = (
    option("--junit", "FILE", "Write JUnit XML, in which only holds passes."),
    option("--summary", "FILE.md", "Write a Markdown summary for a CI job's page."),
)
JSON = flag("--json as_json", "Print one JSON object and nothing else.")
PRINTING = JSON, flag("--quiet -q", "Show no progress.")

RESULTS_FOLDER = output("DIR", "Gets results.csv. Use it again to resume.")
BATCH = (
    option("--jobs -j", "N", "Worker processes. [default: one for each core]", int),
    option("--scheduler", "ADDRESS", "Run the rows on this Dask cluster.", str),
    option("--timeout", "SECONDS", "For each row. [default: the table's, or 600]", float),
    *(ARITHMETIC, DEVICE, SEED),
    option("--threads", "N", "Cores for each row. [default: 1]", int),
    flag("--certificates", "Write one for each row that holds, into DIR/certificates."),
    *(*CI_REPORTS, REPORT, *PRINTING),
)
ACAS_XU = (
    RESULTS_FOLDER,
    option("--networks", "DIR", "The folder with the networks. [default: download]"),
    option("--only", "2_1,2_9", "Run these networks alone.", str),
)
