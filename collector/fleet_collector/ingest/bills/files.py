"""Finding a bill's files, and choosing their reader."""

from collections.abc import Sequence
from pathlib import Path

from fleet_collector.ingest.bills.exports import is_export, read_exports
from fleet_collector.ingest.bills.plain import read_plain
from fleet_collector.ingest.bills.request import BillRequest
from fleet_core.errors import InputError
from fleet_cost.invoices.lines import Bill

_SUFFIXES = (".csv", ".tsv", ".gz", ".parquet")


def read_bill(given: Sequence[Path], request: BillRequest) -> Bill:
    """Return the accelerator lines of one bill, which may be in several files or folders."""
    paths = list({path.resolve(): path for each in given for path in _parts(each)}.values())
    exports = any(is_export(path, request) for path in paths)
    return (read_exports if exports else read_plain)(paths, request)


def _parts(path: Path) -> list[Path]:
    """Return a file, or a folder's data files. BigQuery's have a number and may have no suffix."""
    if not path.is_dir():
        return [path]
    parts = [
        part
        for part in sorted(path.rglob("[!.]*"))
        if part.is_file() and (part.suffix.lower() in _SUFFIXES or part.name[-12:].isdigit())
    ]
    if not parts:
        raise InputError(f"{path}: holds no CSV, gzip or Parquet file; name the bill's folder")
    return parts
