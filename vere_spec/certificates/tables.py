"""One region's proof as the tables of a certificate, in the auditor's numbering."""

from __future__ import annotations

import numpy as np

from vere_spec.audit import model as auditor
from vere_spec.audit.certificate import CASES, INTERVALS, NO_TARGET, PASS, SPLIT
from vere_spec.bounds.evidence import layers_of
from vere_spec.network.graph import Network
from vere_spec.network.model import Model
from vere_spec.search.proof import ProvedRegion
from vere_spec.spec.region import Region

Tables = dict[str, np.ndarray]

_WIDTHS = {"steps": (6,), "passes": (4,), "splits": (3,), "cases": (2,), "entries": (), "columns": ()}
_INTEGERS = (np.int8, np.uint8, np.int16, np.int32, np.int64)


def statement(region: Region, outputs: np.ndarray, all_outputs: int) -> Tables:
    """What a proof of the region shows. `outputs` are the places of the region's own among all of the model's."""
    on_outputs, on_inputs, offset, clauses = region.bad_case_on_box()
    rows, members = np.zeros((len(offset), all_outputs)), np.zeros((len(clauses), len(offset)), bool)
    rows[:, outputs] = on_outputs
    for row, clause in zip(members, clauses, strict=True):
        row[clause] = True
    box = np.array([(written := region.as_written).lower, written.upper])
    return {"box": box, "atoms": np.column_stack([on_inputs, rows, offset]), "clauses": members}


def proof_tables(proved: ProvedRegion, model: Model, audited: auditor.Model) -> Tables:
    assert proved.evidence is not None
    ports = {port.name: port for port in model.runtime.complete.output_ports}
    outputs = np.concatenate([ports[port.name].indices for port in proved.network.output_ports])
    stated = statement(proved.region, outputs, audited.outputs)
    tables = {name: np.zeros((0, *width), int) for name, width in _WIDTHS.items()} | proved.evidence.tables()
    _drop_abandoned(tables)
    _renumber(tables, proved.network, audited, outputs, len(stated["atoms"]))
    is_single = proved.arithmetic == "float" and proved.network.precision == np.float32
    return stated | {name: _compact(rows, is_single and name != "cuts") for name, rows in tables.items() if rows.size}


def _drop_abandoned(tables: Tables) -> None:
    """The steps of the nodes that the root does not reach, as after a search has started again."""
    node, kind, count = tables["steps"].T[:3]
    owners = {each: np.repeat(node[kind == each], count[kind == each]) for each in (PASS, SPLIT, CASES)}
    halves, cases = tables["splits"][:, 1:], tables["cases"][:, 1]
    ancestor = np.arange(1 + max(int(part.max(initial=0)) for part in (node, halves, cases)))
    ancestor[halves], ancestor[cases] = owners[SPLIT][:, None], owners[CASES]
    for _ in range(len(ancestor).bit_length()):
        ancestor = ancestor[ancestor]
    if not ancestor[node].any():
        return
    by_entry = np.repeat(owners[PASS], tables["passes"][:, 3])
    by_table = {"steps": node, "passes": owners[PASS], "entries": by_entry, "values": by_entry}
    for name, owner in (by_table | {"splits": owners[SPLIT], "cuts": owners[SPLIT], "cases": owners[CASES]}).items():
        if name in tables:
            tables[name] = tables[name][ancestor[owner] == 0]


def _renumber(tables: Tables, network: Network, audited: auditor.Model, outputs: np.ndarray, atoms: int) -> None:
    """The auditor also counts the Relus and the outputs that the property does not depend on."""
    nodes = [network.nodes[index] for index in layers_of(network)]
    layers = np.array([0, *(1 + audited.names.index(node.name) for node in nodes[1:]), 1 + len(audited.names)])
    spans = [audited.start[layer] + np.arange(node.size) for layer, node in zip(layers, nodes, strict=False)]
    variables = np.concatenate([*spans, audited.start[-2] + outputs])
    if np.array_equal(variables, np.arange(audited.variables)):
        return
    steps, passes, splits = (tables[name].astype(int) for name in ("steps", "passes", "splits"))
    steps[steps[:, 1] == INTERVALS, 2] = layers[steps[steps[:, 1] == INTERVALS, 2]]
    passes[:, 0] = np.concatenate([variables, audited.variables + variables, [NO_TARGET]])[passes[:, 0]]
    passes[:, 1], splits[:, 0] = layers[passes[:, 1]], variables[splits[:, 0]]
    tables |= {"steps": steps, "passes": passes, "splits": splits, "columns": variables[tables["columns"]]}
    tables["entries"] = np.append(variables, audited.variables + np.arange(atoms))[tables["entries"]]


def _compact(rows: np.ndarray, is_single: bool) -> np.ndarray:
    """In the narrowest type that will do. The auditor allows a float32 model fewer roundings than the prover does,
    which pays for rounding its slopes and multipliers. A pass with a number that is not finite proved nothing."""
    least, greatest = rows.min(), rows.max()
    if rows.dtype.kind != "f":
        kinds = (rows.dtype,) if rows.dtype == np.uint8 else _INTEGERS
        return rows.astype(next(k for k in kinds if np.iinfo(k).min <= least and greatest <= np.iinfo(k).max))
    if not np.isfinite([least, greatest]).all():
        return _compact(np.nan_to_num(rows, posinf=0, neginf=0), is_single)
    fits = rows.itemsize > 4 and max(-least, greatest) < np.finfo(np.float32).max
    return rows.astype(np.float32) if is_single and fits else rows
