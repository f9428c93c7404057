"""Users' rows: reading them from any format, and turning them into tokens."""
# ruff: noqa: F401

from vramplan.inputs.columns import column_key, plain_number
from vramplan.inputs.encoder import check_columns, encode_rows, fingerprint, make_encoder
from vramplan.inputs.lengths import longest_requests, measure_lengths
from vramplan.inputs.provenance import Provenance, read_provenance, train_argv
from vramplan.inputs.rows import Row, rows_of
from vramplan.inputs.table import Table, open_table
