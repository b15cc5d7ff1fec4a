"""Functions of google-research/bert that run_squad and run_pretraining offer under their names."""

from collections.abc import Callable
from typing import Any, NoReturn

from official.models.bert import BertConfig
from official.utils import InputError, files
from official.utils.training.model_fn import ModelFn


def builder_of(model_fn: ModelFn) -> Callable[..., ModelFn]:
    """Returns the `model_fn_builder` of a main that has this model_fn."""

    def model_fn_builder(
        bert_config: BertConfig,
        init_checkpoint: files.PathLike | None,
        learning_rate: float,
        num_train_steps: int | None,
        num_warmup_steps: int | None,
        use_tpu: bool = False,
        use_one_hot_embeddings: bool = False,
    ) -> ModelFn:
        """Returns a model_fn with these settings. The last two arguments change nothing."""
        return model_fn.with_defaults(
            bert_config=bert_config,
            init_checkpoint=init_checkpoint,
            learning_rate=learning_rate,
            num_train_steps=num_train_steps or 1,
            num_warmup_steps=num_warmup_steps or 0,
            max_seq_length=min(bert_config.max_length, 512),
        )

    return model_fn_builder


def convert_squad_examples(*arguments: Any, **options: Any) -> NoReturn:
    """Refuses, since our windows have character offsets in place of the original's token maps."""
    raise InputError(
        "convert_examples_to_features is replaced by official.bert.run_squad.input_fn, which reads "
        "the train_file or the predict_file that its params name"
    )
