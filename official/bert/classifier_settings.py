"""The settings of run_classifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from official.bert.settings import BertSettings, Prediction, implied
from official.utils import InputError, Scope, run_record, setting
from official.utils.flags.fields import Path, Seed, free, group

_COLUMNS = ("text_column", "text_pair_column", "label_column", "id_column")
_OF_CUSTOM = (*_COLUMNS, "label_delimiter", "validation_fraction", "split_seed")


def _plain(name: Any) -> Any:
    return name.lower().replace("-", "").replace("_", "") if isinstance(name, str) else name


TaskName = Annotated[
    Literal["cola", "mrpc", "mnli", "xnli", "sst2", "stsb", "custom"], BeforeValidator(_plain)
]


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(BertSettings):
    """The settings of run_classifier."""

    help_topic: ClassVar[str] = "The task"
    actions: ClassVar[tuple[str, ...]] = (*BertSettings.actions, "do_predict")
    evaluation_settings: ClassVar[tuple[str, ...]] = ("id_column",)

    prediction = group(Prediction)

    task_name: TaskName | None = setting(
        None, "The task: cola, mrpc, mnli, xnli, sst2 or stsb, or custom for files of your own."
    )
    problem_type: Literal["classification", "regression", "multi_label", "tagging"] = setting(
        "classification",
        "What the custom task predicts: one class, a number (regression), any number of labels "
        "(multi_label), or a tag for each word (tagging). Unless you give it, the labels decide.",
        scope=Scope.MODEL,
    )
    label_delimiter: str | None = setting(
        None, "What stands between a text's labels. Unset: a comma, a semicolon or a bar."
    )
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None,
        "To evaluate a custom task that has no dev file, hold out this share of it. Unset: 0.2.",
        "holdout",
    )
    split_seed: Seed = setting(0, "The seed that decides which rows are held out.")
    xnli_language: str = setting(
        "zh", "The two-letter code of the language that XNLI is trained and evaluated in."
    )
    text_column: str = setting(
        "text", "The name of the column that holds the text, in the custom task's files."
    )
    text_pair_column: str = setting(
        "text_pair",
        "The name of the column that holds a second text, if the custom task's files have one.",
    )
    label_column: str = setting(
        "label", "The name of the column that holds the label, in the custom task's files."
    )
    id_column: str = free(
        "id",
        "The name of the column that identifies a test row. Without it, rows are numbered from 0.",
    )
    metric: Literal["accuracy", "f1", "macro_f1", "matthews", "pearson", "spearman"] | None = (
        setting(
            None,
            "The score that stop_threshold and patience go by. Unset: accuracy for classes, "
            "matthews for cola, pearson for regression, and f1 for several labels and for tags.",
        )
    )
    positive_label: str | None = setting(
        None,
        "The class whose F1 is reported. Unset: the later of two classes, or the mean over more.",
    )
    label_names: tuple[str, ...] = setting(
        ("0", "1"),
        "The name of each class, in the order of the outputs.",
        scope=Scope.MODEL,
        flag=False,
    )
    has_text_pairs: bool | None = setting(
        None, "Whether the custom task's files have a second text.", flag=False
    )
    model_dir: Path = "runs/bert_classifier"
    num_train_examples: PositiveInt | None = 3668

    def validate(self) -> None:
        super().validate()
        self.require_effect(
            xnli_language=(self.task_name in ("xnli", None), "--task_name xnli"),
            **dict.fromkeys(_OF_CUSTOM, (self.task_name in ("custom", None), "--task_name custom")),
            positive_label=(self.problem_type == "classification", "one class for each text"),
        )

    @property
    def classifier_head(self) -> tuple[str, tuple[str, ...]]:
        return self.problem_type, self.label_names

    @property
    def positive_class(self) -> int | None:
        if self.positive_label is None:
            return 1 if len(self.label_names) == 2 else None
        if self.positive_label not in self.label_names:
            raise InputError(
                f"positive_label {self.positive_label!r} is none of {self.label_names!s:.200}"
            )
        return self.label_names.index(self.positive_label)

    @property
    def takes_pairs(self) -> bool:
        """Whether each example has two texts."""
        return bool(self.has_text_pairs) or self.task_name in ("mrpc", "mnli", "xnli", "stsb")

    @property
    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COLUMNS}


def implied_for_classifier(settings: ClassifierSettings) -> Mapping[str, Any]:
    """A run that is only applied, as init_checkpoint, reads its text as it did in training."""
    is_applied = settings.init_checkpoint and not settings.do_train
    source = run_record.settings_of(settings.init_checkpoint or "") if is_applied else {}
    of_custom = (
        (*_COLUMNS, "label_delimiter", "has_text_pairs") if settings.task_name == "custom" else ()
    )
    inherited = {name: source[name] for name in ("max_seq_length", *of_custom) if name in source}
    return {**implied(settings), **inherited}
