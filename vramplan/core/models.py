"""Finding a model's shape: in the catalog, or from its `config.json` (then cached)."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from vramplan.core.errors import InputError, did_you_mean
from vramplan.core.files import atomic_path, read_text
from vramplan.core.paths import DATA_DIR, user_cache_dir
from vramplan.core.shape import ModelShape

logger = logging.getLogger(__name__)

# Part of the cache's path: raise it when `ModelShape` or its derivation changes.
SHAPE_CACHE_VERSION = 4
_SIZES = {"vocab_size": "vocab_size", "hidden_size": "hidden_size", "layers": "num_hidden_layers"}


@cache
def catalog() -> dict[str, ModelShape]:
    text = (DATA_DIR / "shapes.json").read_bytes()
    shapes: dict[str, ModelShape] = {}
    for name, entry in msgspec.json.decode(text, type=dict[str, ModelShape | str]).items():
        shapes[name] = shapes[entry] if isinstance(entry, str) else entry
    return shapes


@cache
def load_shape(model: str, trust_remote_code: bool = False) -> ModelShape:
    """The shape of a hub id or a folder. A folder wins over a hub id of the same name."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return _shape_from_config(str(folder), folder / "config.json", trust_remote_code)
    for name, shape in catalog().items():
        if name.lower() == model.lower():
            return shape
    return _shape_from_config(model, _download_config(model), trust_remote_code)


def model_of_config(name: str, config: Mapping[str, Any]) -> str:
    """The name, if it gives a model of these sizes; else a folder in the cache with the config.

    A script may build its model in code, or add tokens to one.
    """
    text = config.get("text_config") or config
    with suppress(InputError):
        shape = load_shape(name) if name else None
        if shape and all(text.get(key) in (None, getattr(shape, n)) for n, key in _SIZES.items()):
            return name
    stored = dict(config)
    if (stored.get("quantization_config") or {}).get("quant_method") == "bitsandbytes":
        del stored["quantization_config"]  # It is the script's doing, and a setting of the job.
    content = msgspec.json.encode(stored, order="sorted")
    folder = user_cache_dir() / "models" / hashlib.sha256(content).hexdigest()[:16]
    with atomic_path(folder / "config.json") as temporary:
        temporary.write_bytes(content)
    return str(folder)


def config_file(model: str) -> Path:
    folder = Path(model).expanduser()
    return folder / "config.json" if folder.is_dir() else _download_config(model)


def _shape_from_config(model: str, config_path: Path, trust_remote_code: bool) -> ModelShape:
    if not config_path.is_file():
        is_adapter = config_path.with_name("adapter_config.json").is_file()
        way_out = (
            "It is a PEFT adapter: give its base model, and this folder as --adapter."
            if is_adapter
            else "Give the folder that holds the model."
        )
        raise InputError(f"{model} has no config.json. {way_out}")
    config = read_text(config_path)
    digest = hashlib.sha256(f"{trust_remote_code}{config}".encode()).hexdigest()
    cached = user_cache_dir() / f"shapes-v{SHAPE_CACHE_VERSION}" / f"{digest}.json"
    try:
        return msgspec.json.decode(cached.read_bytes(), type=ModelShape)
    except (OSError, msgspec.DecodeError):
        logger.debug("Building %s on the meta device", model)

    try:
        from vramplan.core.meta_shape import shape_of_folder
    except ImportError as error:
        raise InputError(
            f"{model} is not in the catalog, and reading its config needs torch and transformers "
            f"({error})."
        ) from error

    shape = shape_of_folder(model, trust_remote_code)
    try:
        with atomic_path(cached) as temporary:
            temporary.write_bytes(msgspec.json.encode(shape))
    except InputError as error:
        logger.debug("The shape is not cached: %s", error)
    return shape


def _download_config(model: str) -> Path:
    if model.startswith(("/", ".", "~")) or model.count("/") > 1 or Path(model).is_file():
        raise InputError(f"The model {model} is not a folder. Give a model's folder or a hub id.")

    from huggingface_hub import errors, hf_hub_download

    hint = did_you_mean(model, catalog()) or "".join(
        f" Did you mean {name}?" for name in catalog() if name.lower().endswith(f"/{model.lower()}")
    )
    way_out = "A folder with only its config.json is enough for planning."
    try:
        return Path(hf_hub_download(model, "config.json"))
    except errors.GatedRepoError as error:
        raise InputError(
            f"The model {model} is gated. Accept its terms at https://huggingface.co/{model}, "
            f"then log in with `hf auth login` or set HF_TOKEN. {way_out}"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"Unknown model {model!r}: it is not a folder, not in the catalog and not on the "
            f"hub.{hint} If it is private, log in with `hf auth login`."
        ) from error
    except Exception as error:  # The hub's HTTP client, and so its errors, differ by version.
        raise InputError(
            f"Unknown model {model!r}: it is not a folder, not in the catalog, and the hub did "
            f"not give its config.json ({type(error).__name__}).{hint} Check the name, the "
            f"network and HF_TOKEN. {way_out}"
        ) from error
