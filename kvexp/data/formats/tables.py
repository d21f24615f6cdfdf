"""What CSV files and worksheets share: a header below any titles, and rows of text cells."""

from collections.abc import Iterable, Sequence

from kvexp.data.cells import Cell
from kvexp.data.records import PUBLISHED_COLUMNS, RecordError, Records, find_column, plain_name
from kvexp.data.settings import Columns
from kvexp.errors import KvexpError

MAX_TITLE_LINES = 50


def find_header(lines: Sequence[Sequence[str]], columns: Columns) -> int | None:
    """The first line that names two of the expected columns, or failing that one. Above it are titles."""
    mapped = [name for _, column in columns if column for name in (column, column.partition(".")[0])]
    expected = set(map(plain_name, [*mapped, *PUBLISHED_COLUMNS]))
    counts = [min(2, len(expected & set(map(plain_name, cells)))) for cells in lines]
    return counts.index(max(counts)) if any(counts) else None


def no_header(path: str, lines: Sequence[Sequence[str]], columns: Columns) -> KvexpError:
    first = next((cells for cells in lines if "".join(cells).strip()), None)
    if first is None:
        return KvexpError(f"{path} holds no rows")
    return KvexpError(
        f"{path}: no header names the columns {columns.context!r}, {columns.question!r} and {columns.answer!r}; "
        f"the file starts with {', '.join(filter(str.strip, first)).strip()[:120]!r}. Add a header, or give your "
        "names to dataset.columns.context, dataset.columns.question and dataset.columns.answer"
    )


def table_records(rows: Iterable[tuple[str, list[str]]], columns: Columns) -> Records:
    """`rows` starts with the header, and all are as wide as it is, or blank."""
    rows = iter(rows)
    where, header = next(rows)
    try:
        found = {field: column and find_column(header, column) for field, column in columns}
        context, task = found["context"], found["task"]
        above: dict = {}
        for where, cells in rows:
            if cells == header or not any(map(str.strip, cells)):  # joined files repeat their header
                yield where, {}
                continue
            record = {name: Cell.of(cell) for name, cell in zip(header, cells, strict=True)}
            emptied = context and not record[context].strip() and above.get(context, "").strip()
            if emptied and (not task or record[task].strip() in ("", above[task].strip())):
                raise RecordError(
                    "the context is empty, but not in the row above, as after merged cells. Repeat it in every row, "
                    "or give the rows that have none a task of their own"
                )
            above = record
            yield where, record
    except RecordError as error:
        raise KvexpError(f"{where}: {error}") from None
