"""Reading a certificate, as docs/certificates.md describes it. No number in it is trusted."""

import zipfile

import numpy as np

from vere_spec.audit.files import reading, require

VERSION, MOST_BYTES, MOST_ARRAYS, MOST_ROWS, MOST_CLAUSES, NO_TARGET = 1, 2**31, 2**18, 2**25, 2**16, -1
INTERVALS, PASS, SPLIT, CASES = range(4)


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For lists of these lengths, laid end to end: each item's list, and its place there."""
    lists = np.repeat(np.arange(len(counts)), counts)
    return lists, np.arange(len(lists)) - (np.cumsum(counts) - counts)[lists]


def _table(arrays: dict[str, np.ndarray], name: str, kinds: str, *shape: int) -> np.ndarray:
    """An absent table is empty. In `shape`, 0 is any size."""
    array = arrays.pop(name, np.zeros(shape, {"f": float, "b": bool}.get(kinds, np.uint8)))
    fits = array.ndim == len(shape) and all(n in (0, m) for n, m in zip(shape, array.shape, strict=True))
    require(fits and array.dtype.kind in kinds and array.itemsize <= 8, f"{name} has the wrong shape or type")
    require(len(array) <= (MOST_BYTES if array.ndim == 1 else MOST_ROWS), f"{name} has too many rows")
    limit, least, greatest = np.inf if kinds == "f" else 2**31, array.min(initial=0), array.max(initial=0)
    require(-limit < float(least) <= float(greatest) < limit, f"{name} holds NaN or a number that is too large")
    return array.astype({"f": float, "iu": int, "b": bool}[kinds]) if array.ndim == 2 else array


class Proof:
    """That no input of `box` makes all atoms of a clause true."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.box, self.atoms = _table(arrays, "box", "f", 2, 0), _table(arrays, "atoms", "f", 0, 0)
        self.clauses, self.cases = _table(arrays, "clauses", "b", 0, 0), _table(arrays, "cases", "iu", 0, 2)
        self.steps, self.passes = _table(arrays, "steps", "iu", 0, 6), _table(arrays, "passes", "iu", 0, 4)
        self.splits, self.cuts = _table(arrays, "splits", "iu", 0, 3), _table(arrays, "cuts", "f", 0)
        self.entries, self.values = _table(arrays, "entries", "iu", 0), _table(arrays, "values", "f", 0, 2)
        self.slopes, self.coarse = _table(arrays, "slopes", "f", 0), _table(arrays, "coarse", "u", 0)
        self.columns = _table(arrays, "columns", "iu", 0)
        (_, kind, count, first, width, upper), (target, _, lower, entries) = self.steps.T, self.passes.T
        unsigned = (self.steps[:, :5], target - NO_TARGET, entries, self.splits, self.cases, self.entries, self.columns)
        require(all((part >= 0).all() for part in unsigned) and (kind <= CASES).all(), "an index is out of range")
        counts = count[:, None] * (kind[:, None] == [INTERVALS, PASS, SPLIT, CASES])
        stated = [*counts.sum(axis=0)[[PASS, SPLIT, SPLIT, CASES]], entries.sum(), entries.sum()]
        tables = (self.passes, self.splits, self.cuts, self.cases, self.entries, self.values)
        require(stated == list(map(len, tables)) and not arrays, "its tables are not those that its steps state")
        require(self.clauses.shape[1] == len(self.atoms), "its clauses do not fit its atoms")
        require(max(self.clauses.shape) <= MOST_CLAUSES, f"a proof has over {MOST_CLAUSES:,} clauses or atoms")
        require((self.cases[:, 0] < len(self.clauses)).all(), "a case names no clause")
        require((first + width <= len(self.columns)).all(), "a step reads beyond the columns")
        for at, size in ((upper, width), (lower, np.repeat(width, counts[:, PASS]))):
            room = np.where(at < 0, len(self.coarse) - ~at, len(self.slopes) - at)
            require((size <= np.maximum(room, 0)).all(), "a pass reads beyond the slopes")
        require(np.diff(np.sort(np.r_[0, self.splits[:, 1:].ravel(), self.cases[:, 1]])).all(), "its nodes are no tree")
        self.first_row = np.cumsum(counts, axis=0)[np.arange(len(kind)), kind] - count
        self.first_entry = np.cumsum(entries) - entries

    def fits(self, start: list[int]) -> bool:
        """Whether it names only what a model has whose layers start at these variables."""
        size, layers, widths = start[-1], np.unique(self.steps[self.steps[:, 1] == INTERVALS, 2]), self.steps[:, 4]
        named = self.columns, self.splits[:, 0], self.passes[:, 0] // 2, self.entries.astype(int) - len(self.atoms)
        return all((i < size).all() for i in (*named, widths - 1)) and all(0 < k < len(start) - 1 for k in layers)

    def last_layers(self, start: list[int]) -> np.ndarray:
        """The one that each step bounds, or that its passes start from."""
        (_, kind, count, *_), (target, _, _, entries) = self.steps.T, self.passes.T
        by_pass, by_step = np.where(target == NO_TARGET, 0, target % start[-1]), np.zeros(len(kind), int)
        np.maximum.at(by_pass, ragged(entries)[0], self.entries.astype(int))
        np.maximum.at(by_step, np.repeat(np.flatnonzero(kind == PASS), count[kind == PASS]), by_pass)
        return np.where(kind == INTERVALS, count, np.searchsorted(start[1:-1], by_step, "right"))

    def hints(self, steps: np.ndarray, rows: np.ndarray, is_on: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
        """For some passes: the slopes for positive and for negative coefficients, multipliers, and atoms' weights."""
        (first, width, upper), end = self.steps[steps, 3:].T, is_on.shape[1]
        below, above, multipliers = np.zeros((3, len(rows), end + 1))  # the last column takes what is out of reach
        below[:, :end] = above[:, :end] = is_on
        row, place = ragged(width)
        at = row * (end + 1) + np.minimum(self.columns[first[row] + place], end, dtype=int)
        for table, offset in ((below, self.passes[rows, 2][row]), (above, upper[row])):
            fine, coarse = np.flatnonzero(offset >= 0), np.flatnonzero(offset < 0)
            table.put(at[fine], self.slopes[offset[fine] + place[fine]])
            table.put(at[coarse], self.coarse[~offset[coarse] + place[coarse]] / 255)
        row, place = ragged(self.passes[rows, 3])
        entries, weights = self.first_entry[rows][row] + place, np.zeros((len(rows), len(self.atoms)))
        named, (slope, multiplier) = self.entries[entries].astype(int), self.values[entries].T
        entry, is_atom = (row, np.minimum(named, end)), named >= size
        below[entry], above[entry], multipliers[entry] = slope, slope, multiplier
        weights[row[is_atom], named[is_atom] - size] = np.maximum(multiplier[is_atom], 0)
        return below, above, multipliers, weights

    def covers(self, box: np.ndarray, atoms: np.ndarray) -> bool:
        """Whether a branch lies in the box, and implies each atom of some clause."""
        is_alike = self.box.shape == box.shape and self.atoms.shape[1] == atoms.shape[1]
        if not (is_alike and (self.box[0] <= box[0]).all() and (box[1] <= self.box[1]).all()):
            return False
        implied = [((own[:-1] == atoms[:, :-1]).all(axis=1) & (own[-1] <= atoms[:, -1])).any() for own in self.atoms]
        return bool((np.array(implied, bool) | ~self.clauses).all(axis=1).any())


def read_certificate(path: object) -> list[Proof]:
    with reading(f"{path} is no usable certificate"), zipfile.ZipFile(str(path)) as archive:
        members, groups = archive.infolist(), dict[str, dict[str, np.ndarray]]()
        is_small = len(members) <= MOST_ARRAYS and sum(member.file_size for member in members) <= MOST_BYTES
        require(is_small, f"it is larger than the limit of {MOST_BYTES:,} bytes or {MOST_ARRAYS:,} arrays")
        for member in members:
            require(member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), "it is not packed by deflate")
            group, _, name = member.filename.removesuffix(".npy").rpartition("/")
            groups.setdefault(group, {})[name] = np.lib.format.read_array(archive.open(member), allow_pickle=False)
        version = groups.pop("", {}).get("version", np.zeros(0))
        require(version.size == 1 and version.item() == VERSION, f"it is not of version {VERSION}")
        return list(map(Proof, groups.values()))
