"""`acasxu`: the 45 ACAS Xu collision-avoidance networks and their ten properties."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vere_spec.api.inputs import PathLike
from vere_spec.budget import DEFAULT_TIMEOUT, Progress
from vere_spec.errors import InputError
from vere_spec.files import shipped
from vere_spec.files.cache import cache_folder
from vere_spec.suites.jobs import BatchResult, Job
from vere_spec.suites.running import REPAIRED, certificate_in, run_jobs, split_options

ADDRESS = (
    "https://raw.githubusercontent.com/stanleybak/vnncomp2021/"
    "90419aadcf06cf543ce5c1706cae1059dc9fa6cf/benchmarks/acasxu"
)
SPECS = shipped.SPECS / "acasxu"
DOMAIN = SPECS / "domain.vnnlib"


@dataclass(frozen=True)
class Entry:
    """One network, such as 2_9, with the numbers of the properties that apply to it and of those that it violates."""

    name: str
    applicable: tuple[int, ...]
    violated: tuple[int, ...]
    sha256: str

    @property
    def file_name(self) -> str:
        return f"ACASXU_run2a_{self.name}_batch_2000.onnx"

    @property
    def benchmarked(self) -> list[int]:
        """The properties that the competition runs: those that apply, and always the first four."""
        return sorted({1, 2, 3, 4, *self.applicable})


def read_table(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((shipped.ACASXU / name).read_text("utf-8").splitlines()))


def entries() -> list[Entry]:
    def numbers(cell: str) -> tuple[int, ...]:
        return tuple(map(int, cell.split()))

    rows = read_table("networks.csv")
    return [Entry(row["network"], numbers(row["applicable"]), numbers(row["violated"]), row["sha256"]) for row in rows]


def spec(number: int) -> Path:
    return SPECS / f"prop_{number}.vnnlib"


def acasxu(
    command: str,
    output: PathLike,
    *,
    networks: PathLike | None = None,
    only: str | Iterable[str] | None = None,
    certificates: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> BatchResult:
    """A batch that runs `verify` on the competition's 186 instances, or `repair` on the 35 faulty networks.

    Each network is repaired for all its applicable properties at once. `only` picks networks, as in "2_1,2_9".
    Without the folder `networks` they are downloaded once. The other arguments are those of `batch`.
    """
    if command not in ("verify", "repair"):
        raise InputError(f"the command is {command!r}; choose verify or repair")
    if command == "repair":
        options = with_repair_defaults(options)
    shared, options = split_options(command, options)
    options["timeout"] = float(DEFAULT_TIMEOUT if timeout is None else timeout)
    chosen = _choose(only, faulty=command == "repair")
    source = _download(chosen, progress) if networks is None else _locate(chosen, Path(networks))
    repaired = Path(output, REPAIRED) if command == "repair" else None
    work = [job for entry in chosen for job in _jobs(entry, source, shared, options, repaired)]
    if certificates:
        work = [replace(job, certificate=certificate_in(Path(output), _stem(job))) for job in work]
    return run_jobs(work, Path(output), jobs, scheduler, progress)


def _stem(job: Job) -> str:
    return Path(job.onnx).stem + ("" if job.output else f".{Path(job.vnnlib).stem}")


def with_repair_defaults(options: dict[str, Any]) -> dict[str, Any]:
    return {"decision": "argmin", "domain": None if options.get("data") else DOMAIN} | options


def network_files(networks: PathLike | None) -> list[Path]:
    """The network files in the folder `networks`, or without it in the download cache."""
    folder = _downloads() if networks is None else Path(networks)
    return [path for pattern in ("ACASXU_*", "onnx/ACASXU_*") for path in sorted(folder.glob(pattern))]


def _downloads() -> Path:
    return cache_folder() / "acasxu"


def _jobs(
    entry: Entry, source: Path, shared: dict[str, list[Path]], options: dict[str, Any], repaired: Path | None
) -> Iterator[Job]:
    """With the folder `repaired`, one repair for all properties; without it, a verification of each."""
    inputs = {"model": [source / entry.file_name], "properties": [], **shared}  # the order is part of the resume key
    if not repaired:
        for path in map(spec, entry.benchmarked):
            yield Job(entry.file_name, path.name, inputs | {"properties": [path]}, options)
        return
    given = list(map(spec, entry.violated or entry.applicable))
    keep = [path for path in map(spec, entry.applicable) if path not in given] + shared.get("keep", [])
    names = " ".join(path.name for path in given)
    yield Job(entry.file_name, names, inputs | {"properties": given, "keep": keep}, options, repaired / entry.file_name)


def _choose(only: str | Iterable[str] | None, faulty: bool) -> list[Entry]:
    known = {entry.name: entry for entry in entries()}
    if only is None:
        return [entry for entry in known.values() if entry.violated or not faulty]
    names = (only if isinstance(only, str) else ",".join(only)).replace(",", " ").split() or [""]
    for name in names:
        if name not in known:
            raise InputError(f"--only names {name!r}; the networks are 1_1 to 5_9, as in --only 2_1,2_9")
    return [entry for name, entry in known.items() if name in names]


def _locate(chosen: list[Entry], folder: Path) -> Path:
    """Where the networks are: in the folder itself, or in its subfolder `onnx` as in the competition."""
    for place in (folder, folder / "onnx"):
        if any(os.path.isfile(place / (entry.file_name + end)) for entry in chosen for end in ("", ".gz")):
            return place
    raise InputError(f"--networks {folder}: holds no {chosen[0].file_name}. Leave the option out to download it.")


def _download(chosen: list[Entry], progress: Progress | None) -> Path:
    import pooch

    folder, address = _downloads(), (os.environ.get("VERE_SPEC_ACASXU_URL") or ADDRESS).rstrip("/")
    logger = pooch.get_logger()
    disabled, logger.disabled = logger.disabled, True
    try:
        for number, entry in enumerate(chosen):
            if progress:
                progress("Fetching the networks", number / len(chosen))
            url = f"{address}/{entry.file_name}"
            pooch.retrieve(url, f"sha256:{entry.sha256}", entry.file_name, folder)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{url}: cannot be fetched into {folder}: {error}. Give a folder with the networks as --networks DIR."
        ) from None
    finally:
        logger.disabled = disabled
    return folder
