"""Users' rows: reading them from any format, and turning them into tokens."""

from vramplan.inputs.columns import column_key, plain_number
from vramplan.inputs.encoder import check_columns, encode_rows, fingerprint, make_encoder
from vramplan.inputs.lengths import longest_requests, measure_lengths
from vramplan.inputs.provenance import Provenance, read_provenance, train_argv
from vramplan.inputs.rows import Row, rows_of
from vramplan.inputs.table import Table, open_table

__all__ = [
    "Provenance",
    "Row",
    "Table",
    "check_columns",
    "column_key",
    "encode_rows",
    "fingerprint",
    "longest_requests",
    "make_encoder",
    "measure_lengths",
    "open_table",
    "plain_number",
    "read_provenance",
    "rows_of",
    "train_argv",
]
