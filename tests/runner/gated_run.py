"""`python gated_run.py GATE ARGUMENTS...` is `vramplan ARGUMENTS...` on an input that stalls.

A row goes on only once the file GATE holds a higher number, so the run cannot end before its test.
"""

import sys
import time
from pathlib import Path

from vramplan.cli.main import main
from vramplan.runner import batch

gate, encode_rows = Path(sys.argv[1]), batch.encode_rows


def gated_rows(*arguments):
    for row, request in encode_rows(*arguments):
        while row.index >= int(gate.read_text() or 0):
            time.sleep(0.02)
        yield row, request


batch.encode_rows = gated_rows
main(sys.argv[2:])
