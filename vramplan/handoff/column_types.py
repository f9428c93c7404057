"""Parquet types for rows that came without any, chosen so that each value reads back the same.

Arrow's own inference gives every object of a column the union of their keys, in one order. A chat
template can see both changes, so such a column is stored as JSON, which `datasets` reads back.
So is an object with a null of its own, which in a struct would pass for a missing key.
"""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

Shape = Any
"""A type: None (only nulls), a scalar's class, `[item]`, `((key, shape), ...)` or IRREGULAR."""
IRREGULAR = "irregular"

_SCALARS = {
    None: pa.null(),
    str: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
}
_LARGEST_INT = 2**63 - 1  # Of Arrow's int64.


def widen_column(shape: Shape, value: Any) -> Shape:
    """The shape of a column that also holds `value`. A column of numbers may mix 1 and 1.5."""
    if (shape, type(value)) in ((int, float), (float, int)) and _widen(None, value) != IRREGULAR:
        return float
    return _widen(shape, value)


def _widen(shape: Shape, value: Any) -> Shape:
    if value is None or shape == IRREGULAR:
        return shape
    if isinstance(value, list) and isinstance(shape, list | None):
        item = shape[0] if shape else None
        for element in value:
            item = _widen(item, element)
        return IRREGULAR if item == IRREGULAR else [item]
    if isinstance(value, dict) and value and isinstance(shape, tuple | None):
        known = dict(shape) if shape else dict.fromkeys(value)
        if list(known) != list(value) or None in value.values():
            return IRREGULAR
        fields = tuple((key, _widen(known[key], value[key])) for key in known)
        return IRREGULAR if any(field == IRREGULAR for _, field in fields) else fields
    too_large = type(value) is int and abs(value) > _LARGEST_INT
    fits = type(value) in _SCALARS and shape in (None, type(value))
    return type(value) if fits and not too_large else IRREGULAR


def arrow_type(shape: Shape) -> pa.DataType:
    if shape == IRREGULAR:
        return pa.json_()
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, tuple):
        return pa.struct([(key, arrow_type(field)) for key, field in shape])
    return _SCALARS[shape]


def arrow_array(shape: Shape, values: Sequence[Any]) -> pa.Array:
    if shape == IRREGULAR:
        values = [None if one is None else json.dumps(one, ensure_ascii=False) for one in values]
    elif shape is float:
        values = [None if one is None else float(one) for one in values]
    return pa.array(values, arrow_type(shape))
