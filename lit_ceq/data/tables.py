"""CSV files as spreadsheets and pandas save them."""

import csv
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import pandas as pd

from lit_ceq.errors import UserError

ENCODING = "utf-8-sig"
SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 50


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """Return the named columns as trimmed text, indexed by line number, with no empty cell.

    The header is the first line that names every required column, which also tells the
    separator. An optional column that is absent or wholly empty is left out.
    """
    try:
        lines_above, separator = _find_header(path, required)
        table = pd.read_csv(
            path,
            sep=separator,
            header=None,
            skiprows=lines_above,
            dtype=str,
            encoding=ENCODING,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except (OSError, csv.Error, pd.errors.ParserError) as error:
        raise UserError(f"Could not read {path}: {str(error).strip()}") from error

    table.index += lines_above + 1
    table.columns = table.iloc[0].map(_column_name).tolist()
    table = table.loc[:, table.columns.isin([*required, *optional])]
    if repeated := table.columns[table.columns.duplicated()].tolist():
        raise UserError(f"{path} has more than one {repeated[0]!r} column.")
    table = table.apply(lambda column: column.str.strip())
    is_header = (table == table.iloc[0]).all(axis=1)  # joined files repeat it
    table = table[~is_header & (table != "").any(axis=1)]
    if table.empty:
        raise UserError(f"{path} has no rows below its header.")
    table = table[[name for name in table if name in required or (table[name] != "").any()]]
    for name in table:
        require(path, table[name], table[name] != "", "a value")
    return table


def require(path: Path, column: pd.Series, valid: pd.Series, expected: str) -> None:
    """Raise an error that points at the first cell of ``column`` that is not ``valid``."""
    invalid = column[~valid]
    if not invalid.empty:
        others = f" Lines like it: {len(invalid):,}." if len(invalid) > 1 else ""
        raise UserError(
            f"{path}, line {invalid.index[0]}: column {column.name!r} needs {expected}, "
            f"but has {invalid.iloc[0]!r}.{others}"
        )


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().casefold())


def _find_header(path: Path, required: Sequence[str]) -> tuple[int, str]:
    with path.open(encoding=ENCODING) as file:
        lines = list(islice(file, HEADER_SEARCH_LINES))
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if set(required) <= set(map(_column_name, cells)):
                return number, separator
    first = next((line.strip() for line in lines if line.strip()), "")
    raise UserError(
        f"{path} needs a header with the columns {', '.join(required)}. It starts {first[:100]!r}."
    )
