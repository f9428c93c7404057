"""TRL's `DPOTrainer`, taking the reference's log-probs from a precompute folder."""

import copy
import logging
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vramplan.core import InputError
from vramplan.handoff import checks

try:
    import datasets
    import trl
    from trl.trainer import dpo_trainer
    from trl.trainer.utils import create_model_from_path, global_then_local_main_first
except ImportError as error:
    raise InputError(
        f"Training needs TRL 1.20 ({error}). Install it: pip install 'vramplan[trl]'."
    ) from error

from vramplan.handoff.stored import StoredPairs

logger = logging.getLogger(__name__)


class DPOTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer(...)` with one more argument, `precomputed`: the folder.

    No reference model is loaded and no reference pass is made. `train_dataset` and `eval_dataset`
    may be left out, for the folder's own rows; rows that are given are looked up by their text.
    Raises InputError where the values were made with another tokenizer, template or `max_length`.
    """

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        precomputed: str | os.PathLike[str],
        **options: Any,
    ) -> None:
        self._folder = Path(precomputed).expanduser()
        self._provenance = checks.require_provenance(self._folder)
        self._stored: StoredPairs | None = None
        if ref_model is not None:
            raise InputError("With `precomputed` there is no reference model. Drop `ref_model`.")
        args = copy.copy(args) if args else trl.DPOConfig(max_length=self._provenance.max_length)
        checks.refuse_other_config(self._folder, self._provenance, args)
        args.precompute_ref_log_probs = True
        # TRL looks at a row before there is a tokenizer, so these stand for the folder's splits.
        self._stand_ins = {
            name: datasets.Dataset.from_dict({"split": [name]}) for name in ("train", "eval")
        }
        if train_dataset is None:
            train_dataset = self._stand_ins["train"]
        if eval_dataset is None and self._provenance.has_eval:
            eval_dataset = self._stand_ins["eval"]
        if eval_dataset is None and args.eval_strategy != "no":
            raise InputError(
                f"{self._folder} has no evaluation set. Precompute with --eval FILE, or set "
                "eval_strategy to 'no'."
            )
        # For a reference pass of its own, TRL hashes every weight and, under FSDP, loads a second
        # model. It has no switch for either.
        with patch.multiple(
            dpo_trainer, hash_module=lambda _: None, create_model_from_path=self._load_policy_only
        ):
            super().__init__(
                model, None, args, data_collator, train_dataset, eval_dataset, *others, **options
            )
        for difference in checks.differences(
            self._provenance, self.model, self.accelerator.mixed_precision
        ):
            logger.warning(
                "The values in %s were computed with %s, so the first loss will be off ln 2.",
                *(self._folder, difference),
            )

    def _load_policy_only(self, *arguments: Any, **options: Any) -> Any:
        if hasattr(self, "model"):
            return None
        return create_model_from_path(*arguments, **options)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, dataset_name: str
    ) -> Any:
        if not isinstance(dataset, datasets.Dataset):
            raise InputError(
                f"A streamed {dataset_name} dataset cannot be looked up in {self._folder}. Leave "
                "it out, to train on the folder's own rows."
            )
        if self._stored is None:
            checks.refuse_other_tokenizer(self._folder, self._provenance, self._tokenizer)
            with global_then_local_main_first():
                self._stored = StoredPairs(
                    self._folder, self._provenance, self._tokenizer, args.dataset_num_proc
                )
        if dataset is self._stand_ins.get(dataset_name):
            return self._stored.split(dataset_name)
        return self._stored.matching(dataset, dataset_name)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        return dataset
