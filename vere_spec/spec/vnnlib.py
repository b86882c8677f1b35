"""Reading VNN-LIB 1.0 and 2.0 files."""

from __future__ import annotations

from pathlib import Path

from vere_spec.files.reading import read_text
from vere_spec.spec.covering import searched_regions
from vere_spec.spec.normal_form import NormalForm
from vere_spec.spec.property import Property
from vere_spec.spec.query import Query
from vere_spec.spec.region import Condition, Region
from vere_spec.spec.syntax import Source


def read_property(path: Path) -> Property:
    return as_property(_with_outputs(read_query(path)))


def read_query(path: Path) -> Query:
    return _with_inputs(Query(Source(path, read_text(path))))


def as_property(query: Query) -> Property:
    path, (regions, notices) = query.source.path, searched_regions(query)
    name, declared = Path(path.name.removesuffix(".gz")).stem, query.variables.declaration
    kept = query if query.rounds_arithmetic or query.has_strict_outputs else None
    return Property(path, name, query.inputs, query.outputs, regions, query.written, notices, declared, kept)


def depends_on_types(path: Path) -> bool:
    """Whether the file would mean something else if its declared types were `real`."""
    text = read_text(path)
    query = Query(Source(path, text)) if "declare-network" in text else None
    return query is not None and (query.rounds_constants or query.rounds_arithmetic)


def read_domain(path: Path) -> tuple[Region, ...]:
    """The file's input regions. Whatever it says of outputs is ignored, and each condition is always true."""
    return NormalForm(_of_one_run(_with_inputs(Query(Source(path, read_text(path)), inputs_only=True)))).regions()


def read_condition(path: Path) -> Condition:
    """The file's output condition. Its input bounds are ignored, and may be missing."""
    return NormalForm(_of_one_run(_with_outputs(Query(Source(path, read_text(path)))))).condition()


def _of_one_run(query: Query) -> Query:
    if (declared := query.variables.declaration) and declared.beyond_one_run:
        raise query.source.error(None, f"has {declared.beyond_one_run}, which only a property to verify may have.")
    return query


def _with_inputs(query: Query) -> Query:
    if not query.inputs:
        raise query.source.error(None, "declares no input. A VNN-LIB file starts like (declare-const X_0 Real).")
    return query


def _with_outputs(query: Query) -> Query:
    if not query.names_an_output:
        raise query.source.error(
            None, "has no output condition. Assert the outputs that must never occur, as in (assert (>= Y_0 1.0))."
        )
    return query
