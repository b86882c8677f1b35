"""Running the commands, and the tables that a batch reads and writes."""

import csv

from click.testing import CliRunner

from vere_spec.cli.main import app


def command(*words, app=app):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def write_table(folder, *rows):
    with (folder / "instances.csv").open("w", newline="") as file:
        csv.writer(file).writerows(row.split() if isinstance(row, str) else row for row in rows)
    return folder / "instances.csv"


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_results(folder):
    return read_rows(folder / "results.csv")
