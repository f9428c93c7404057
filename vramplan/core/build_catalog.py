"""`python -m vramplan.core.build_catalog`: derive `data/shapes.json` from the configs.

The shapes are stored so that planning for a catalog model needs neither torch nor a network.
"""

import json

import msgspec
from transformers import AutoConfig

from vramplan.core.meta_shape import shape_of_config
from vramplan.core.paths import DATA_DIR
from vramplan.core.shape import ModelShape


def build_shapes() -> dict[str, ModelShape]:
    shapes: dict[str, ModelShape] = {}
    for name, config in json.loads((DATA_DIR / "architectures.json").read_bytes()).items():
        parameters, other_names = config.pop("parameters"), config.pop("also", [])
        config.pop("source", None)
        shape = shape_of_config(AutoConfig.for_model(**config))
        if shape.parameters != parameters:
            raise ValueError(f"{name} builds with {shape.parameters}, not {parameters}")
        shapes |= dict.fromkeys([name, *other_names], shape)
    return shapes


def shapes_json(shapes: dict[str, ModelShape]) -> str:
    """A line for each model. A shape is written once; later models name the first that has it."""
    first_with: dict[ModelShape, str] = {}
    lines = []
    for name, shape in shapes.items():
        first = first_with.setdefault(shape, name)
        value = msgspec.json.encode(shape if first == name else first).decode()
        lines.append(f"{json.dumps(name)}: {value}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    (DATA_DIR / "shapes.json").write_text(shapes_json(build_shapes()))
