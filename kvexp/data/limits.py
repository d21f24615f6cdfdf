"""Sizes past which input is refused at once. Each is well above what a published benchmark needs."""

MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 32_000_000  # about 8 million tokens
MAX_TURNS = 1000
MAX_JSON_CHARACTERS = 64_000_000  # of one value, which may hold many rows: SQuAD's training set has 42 million
MAX_GZIP_BYTES = 2_000_000_000  # unpacked
MAX_WHOLE_FILE = 256_000_000  # what is not streamed: the unpacked bytes of a workbook, the characters of a text
MAX_LENGTH = 2**21  # tokens of a row that kvexp makes
MAX_GENERATED_ROWS = 100_000
MAX_GENERATED_TOKENS = 5_000_000_000

TOO_LARGE = f"a row may hold at most {MAX_ROW_CHARACTERS:,} characters"
TOO_MANY = f"a dataset may have at most {MAX_ROWS:,} rows"
