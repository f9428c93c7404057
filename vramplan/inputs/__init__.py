"""Users' rows: reading them from any format, and turning them into tokens."""
# ruff: noqa: F401

from vramplan.inputs.columns import column_key, plain_number
from vramplan.inputs.encoder import encode_rows, fingerprint
from vramplan.inputs.job_input import open_inputs
from vramplan.inputs.layouts import RowLayout
from vramplan.inputs.lengths import lengths_of, measure_lengths, trial_requests
from vramplan.inputs.provenance import Provenance, read_provenance, train_argv
from vramplan.inputs.rows import Row, rows_of
from vramplan.inputs.table import Table, open_table
