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
    shapes = {}
    for name, config in json.loads((DATA_DIR / "architectures.json").read_bytes()).items():
        parameters = config.pop("parameters")
        shapes[name] = shape_of_config(AutoConfig.for_model(**config))
        if shapes[name].parameters != parameters:
            raise ValueError(f"{name} builds with {shapes[name].parameters}, not {parameters}")
    return shapes


if __name__ == "__main__":
    shapes = build_shapes().items()
    lines = [f"{json.dumps(name)}: {msgspec.json.encode(each).decode()}" for name, each in shapes]
    (DATA_DIR / "shapes.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
