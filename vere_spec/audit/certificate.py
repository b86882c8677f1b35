"""Reading a certificate, as docs/certificates.md describes it. No number in it is trusted."""

import zipfile
from pathlib import Path

import numpy as np

from vere_spec.audit.files import reading, require
from vere_spec.audit.vnnlib import Branch

VERSION = 1
INTERVALS, PASS, SPLIT, CASES = range(4)
MOST_BYTES, MOST_ARRAYS = 2**31, 2**18
NO_TARGET = -1


class Proof:
    """That no input of `box` makes all atoms of a clause true."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        def table(name: str, kinds: str, *shape: int) -> np.ndarray:
            """An absent table is empty. In `shape`, 0 is any size."""
            array = arrays.pop(name, np.zeros(shape, {"f": float, "b": bool}.get(kinds, np.uint8)))
            fits = array.ndim == len(shape) and all(n in (0, m) for n, m in zip(shape, array.shape, strict=True))
            require(fits and array.dtype.kind in kinds and array.itemsize <= 8, f"{name} has the wrong shape or type")
            require(kinds != "f" or np.isfinite(array).all(), f"{name} holds a number that is not finite")
            is_small = kinds != "iu" or -(2**31) <= array.min(initial=0) <= array.max(initial=0) < 2**31
            require(is_small, f"{name} holds a number that is too large")
            return array

        self.box, self.atoms = table("box", "f", 2, 0).astype(float), table("atoms", "f", 0, 0).astype(float)
        self.clauses, self.steps = table("clauses", "b", 0, 0) != 0, table("steps", "iu", 0, 6).astype(int)
        self.passes, self.cases = table("passes", "iu", 0, 4).astype(int), table("cases", "iu", 0, 2).astype(int)
        self.splits, self.cuts = table("splits", "iu", 0, 3).astype(int), table("cuts", "f", 0).astype(float)
        self.entries, self.values = table("entries", "iu", 0), table("values", "f", 0, 2)
        self.columns, self.slopes = table("columns", "iu", 0), table("slopes", "f", 0)
        self.coarse = table("coarse", "u", 0)
        require(not arrays, f"it has unknown tables: {sorted(arrays)}")
        self._check()
        self.first_entry = np.cumsum(self.passes[:, 3]) - self.passes[:, 3]
        self.first_row = np.zeros(len(self.steps), int)
        for kind in (PASS, SPLIT, CASES):
            counts = self.steps[self.steps[:, 1] == kind, 2]
            self.first_row[self.steps[:, 1] == kind] = np.cumsum(counts) - counts

    def _check(self) -> None:
        (_, kind, count, first, width, upper), (target, _, lower, entries) = self.steps.T, self.passes.T
        unsigned = (self.steps[:, :5], target - NO_TARGET, entries, self.splits, self.cases, self.entries, self.columns)
        require(all((part >= 0).all() for part in unsigned) and (kind <= CASES).all(), "an index is out of range")
        stated = [count[kind == k].sum() for k in (PASS, SPLIT, SPLIT, CASES)] + [entries.sum()] * 2
        tables = (self.passes, self.splits, self.cuts, self.cases, self.entries, self.values)
        require(stated == list(map(len, tables)), "its tables do not have the lengths that its steps state")
        require(self.clauses.shape[1] == len(self.atoms), "its clauses do not fit its atoms")
        require((self.cases[:, 0] < len(self.clauses)).all(), "a case names no clause")
        require((first + width <= len(self.columns)).all(), "a step reads beyond the columns")
        for at, size in ((upper, width), (lower, np.repeat(width[kind == PASS], count[kind == PASS]))):
            room = np.where(at < 0, len(self.coarse) - ~at, len(self.slopes) - at)
            require((size <= np.maximum(room, 0)).all(), "a pass reads beyond the slopes")
        nodes = np.sort(np.concatenate([[0], self.splits[:, 1:].ravel(), self.cases[:, 1]]))
        require(np.diff(nodes).all(), "its nodes do not form a tree")

    def slopes_at(self, offset: np.ndarray, place: np.ndarray) -> np.ndarray:
        found, fine = np.empty(len(offset)), offset >= 0
        found[fine], found[~fine] = self.slopes[(offset + place)[fine]], self.coarse[(~offset + place)[~fine]] / 255
        return found

    def covers(self, branch: Branch) -> bool:
        """Whether the branch lies in the box, and implies each atom of some clause."""
        if self.box.shape != branch.box.shape or self.atoms.shape[1] != branch.atoms.shape[1]:
            return False
        if (branch.box[0] < self.box[0]).any() or (branch.box[1] > self.box[1]).any():
            return False
        implied = np.zeros(len(self.atoms), bool)
        for atom in branch.atoms:
            implied |= (self.atoms[:, :-1] == atom[:-1]).all(axis=1) & (self.atoms[:, -1] <= atom[-1])
        return bool((implied | ~self.clauses).all(axis=1).any())


def read_certificate(path: Path | str) -> list[Proof]:
    with reading(f"{path} is no usable certificate"), zipfile.ZipFile(path) as archive:
        members, groups = archive.infolist(), dict[str, dict[str, np.ndarray]]()
        is_small = len(members) <= MOST_ARRAYS and sum(member.file_size for member in members) <= MOST_BYTES
        require(is_small, f"it is larger than the limit of {MOST_BYTES:,} bytes or {MOST_ARRAYS:,} arrays")
        for member in members:
            group, _, name = member.filename.removesuffix(".npy").rpartition("/")
            with archive.open(member) as file:
                groups.setdefault(group, {})[name] = np.lib.format.read_array(file, allow_pickle=False)
        version = groups.pop("", {}).get("version", np.zeros(0))
        require(version.size == 1 and version.item() == VERSION, f"it is not of version {VERSION}")
        return list(map(Proof, groups.values()))
