"""Check that a certificate proves properties of a model. Exit 0 if it proves all, 1 if not, and 2 on bad input."""

import argparse
import sys
from functools import cache

from vere_spec.audit.certificate import read_certificate
from vere_spec.audit.files import Refusal
from vere_spec.audit.model import read_model
from vere_spec.audit.replay import Replay
from vere_spec.audit.vnnlib import Branch, read_property


def audit(model: object, properties: list, certificate: object, arithmetic: str = "float") -> list[str]:
    """A line for each property that the certificate does not prove. Raises `Refusal` on bad input."""
    network, proofs = read_model(model), read_certificate(certificate)
    stated = [(path, read_property(path, network)) for path in properties]
    replayed = cache(lambda proof: Replay(network, proof, arithmetic).failure())

    def failure(branch: Branch) -> str | None:
        proof = next((proof for proof in proofs if proof.covers(*branch)), None)
        return replayed(proof) if proof else "no proof in the certificate covers all of its region and its clauses"

    return [f"{path}: {why}" for path, branches in stated if (why := next(filter(None, map(failure, branches)), None))]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("vere-spec-audit", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    parser.add_argument("properties", metavar="PROP", nargs="+", help="VNN-LIB 1.0; `vere-spec export` converts rules")
    parser.add_argument("certificate", metavar="FILE", help="what --certificate wrote")
    parser.add_argument("--arithmetic", choices=("float", "real"), default="float", help="real leaves out rounding")
    given = parser.parse_args(arguments)
    try:
        failures = audit(given.model, given.properties, given.certificate, given.arithmetic)
    except (Refusal, MemoryError) as error:
        print(f"error: {str(error) or 'there is too little memory'}", file=sys.stderr)
        return 2
    for line in failures or given.properties:
        print(f"{'not ' * bool(failures)}proved in {given.arithmetic} arithmetic: {line}")
    return int(bool(failures))
