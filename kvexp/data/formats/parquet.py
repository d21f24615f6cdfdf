"""Parquet, a few rows at a time."""

from kvexp.data.formats.text import open_bytes
from kvexp.data.limits import MAX_ROW_CHARACTERS, MAX_ROWS, TOO_LARGE, TOO_MANY
from kvexp.data.records import Records
from kvexp.data.settings import TableSettings
from kvexp.errors import KvexpError

_BATCH_BYTES = 2**28


def read_parquet(path: str, settings: TableSettings) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw, pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=2**20) as file:
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            if file.metadata.num_rows > MAX_ROWS:
                raise KvexpError(f"{path}: {TOO_MANY}; split the file")
            if any(group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(1, group.num_rows) for group in groups):
                raise KvexpError(f"{path}: {TOO_LARGE}")
            # A repeated value is stored once, so any one row may be as large as its whole group.
            rows = _BATCH_BYTES // max([1, *(group.total_byte_size for group in groups)])
            batches = file.iter_batches(batch_size=max(1, min(64, rows)), use_threads=False)
            for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), start=1):
                yield f"{path}, row {number}", record
    except pyarrow.ArrowException as error:
        raise KvexpError(f"{path} cannot be read as Parquet: {error}") from None
