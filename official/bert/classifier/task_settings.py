"""The settings that say which task run_classifier solves, and how its files are read."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from official.bert.classifier.tasks import PROCESSORS, DataProcessor
from official.bert.pretrained.weight_names import UNSCALED
from official.bert.settings import BertSettings
from official.models.bert import BertConfig
from official.utils import InputError, Scope, setting
from official.utils.flags.fields import Group, free
from official.utils.training.weights.trained_run import TrainedRun

COLUMNS = ("text_column", "text_pair_column", "label_column", "id_column", "tag_column")
_OF_CUSTOM = (*COLUMNS, "label_delimiter", "validation_fraction", "split_seed")


def _plain(name: Any) -> Any:
    return name.lower().replace("-", "").replace("_", "") if isinstance(name, str) else name


TaskName = Annotated[
    Literal["cola", "mrpc", "mnli", "xnli", "sst2", "stsb", "custom"], BeforeValidator(_plain)
]
Metric = Literal["accuracy", "f1", "macro_f1", "matthews", "pearson", "spearman"]


@dataclass(frozen=True, kw_only=True)
class Task(Group):
    """One of GLUE's tasks, XNLI, or the user's own."""

    help_topic: ClassVar[str] = "The task"
    evaluation_settings: ClassVar[tuple[str, ...]] = ("id_column",)
    main_only: ClassVar[tuple[str, ...]] = ("id_column", "metric")

    task_name: TaskName | None = setting(
        None, "The task: cola, mrpc, mnli, xnli, sst2 or stsb, or custom for files of your own."
    )
    problem_type: Literal["classification", "regression", "multi_label", "tagging"] = setting(
        "classification",
        "What the custom task predicts: one class, a number (regression), any number of labels "
        "(multi_label), or a tag for each word (tagging). Unless you give it, the labels decide.",
        scope=Scope.MODEL,
    )
    xnli_language: str = setting("zh", "The two-letter code of the language to use XNLI in.")
    text_column: str = setting("text", "The custom task's column that holds the text.")
    text_pair_column: str = setting("text_pair", "Its column that holds a second text, if any.")
    label_column: str = setting("label", "The custom task's column that holds the label.")
    tag_column: str | None = setting(
        None,
        "For tagging, the column that holds the tags: its name, such as xpos in CoNLL-U, or its "
        "number, from 1. Unset: upos in CoNLL-U, and else the last.",
    )
    id_column: str = free(
        "id", "The column that identifies a test row. Without it, rows are numbered from 0."
    )
    metric: Metric | None = setting(
        None,
        "The score that stop_threshold and patience go by. Unset: accuracy for classes, "
        "matthews for cola, pearson for regression, and f1 for several labels and for tags.",
    )
    positive_label: str | None = setting(
        None,
        "The class whose F1 is reported. Unset: the later of two classes, or the mean over more.",
    )
    truncate: bool = setting(
        True,
        "Cut a text off at max_seq_length, and do not read the rest in further windows. Unset: "
        "only GLUE's and XNLI's texts are cut.",
    )
    label_scale: tuple[float, float] = setting(
        UNSCALED,
        "The mean and the standard deviation by which a regression's labels are standardised.",
        scope=Scope.MODEL,
        flag=False,
    )
    label_names: tuple[str, ...] = setting(
        ("0", "1"), "The name of each output's class.", scope=Scope.MODEL, flag=False
    )
    has_text_pairs: bool | None = setting(
        None, "Whether the custom task's files have a second text.", flag=False
    )

    def validate(self, settings: BertSettings) -> None:
        settings.require_effect(
            xnli_language=(self.task_name in ("xnli", None), "--task_name xnli"),
            **dict.fromkeys(_OF_CUSTOM, (self.task_name in ("custom", None), "--task_name custom")),
            positive_label=(settings.head.has_one_class, "one class for each text"),
        )
        task = None if settings.use_synthetic_data else self.standard
        if task and settings.asks_for("problem_type") and self.problem_type != task.problem_type:
            raise InputError(f"{task.name} is {task.problem_type}; leave problem_type out")

    def implied(self, settings: BertSettings, config: BertConfig | None) -> dict[str, Any]:
        """A standard task brings its labels, and the user's own texts are read to their end.

        A run that is only applied reads text as it did.
        """
        run = TrainedRun.find(settings.init_checkpoint) if settings.eval_only else None
        names, found = ["max_seq_length", "truncate", "label_scale"], dict[str, Any]()
        if self.task_name == "custom":
            names += [*COLUMNS, "label_delimiter", "has_text_pairs"]
            found = {"max_seq_length": config.max_length, "truncate": False} if config else {}
        if run:
            found = {name: run.settings[name] for name in names if name in run.settings}
        if self.standard and not settings.use_synthetic_data:
            found |= {"label_names": self.standard.labels}
            found |= {"problem_type": self.standard.problem_type}
        return found

    @property
    def standard(self) -> DataProcessor | None:
        """The reader of the task, unless that is the user's own."""
        kind, is_xnli = PROCESSORS.get(self.task_name or ""), self.task_name == "xnli"
        return kind(*[self.xnli_language] * is_xnli) if kind else None

    @property
    def takes_pairs(self) -> bool:
        """Whether each example has two texts."""
        return bool(self.standard.is_pair if self.standard else self.has_text_pairs)
