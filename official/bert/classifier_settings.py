"""The settings of run_classifier."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from official.bert.settings import FineTuningSettings
from official.utils import Scope, setting
from official.utils.flags.run_settings import free
from official.utils.flags.settings import Path

_COLUMNS = ("text_column", "text_pair_column", "label_column", "id_column")


def _plain(name: Any) -> Any:
    return name.lower().replace("-", "").replace("_", "") if isinstance(name, str) else name


TaskName = Annotated[
    Literal["cola", "mrpc", "mnli", "xnli", "sst2", "custom"], BeforeValidator(_plain)
]


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(FineTuningSettings):
    task_name: TaskName | None = setting(None, "cola, mrpc, mnli, xnli, sst2 or custom.")
    xnli_language: str = setting("zh", "XNLI's language.")
    text_column: str = setting("text", "The custom task's text.")
    text_pair_column: str = setting("text_pair", "Its second text, if the files have one.")
    label_column: str = setting("label", "Its label.")
    id_column: str = free("id", "A test row's id. Without one, rows are numbered from 0.")
    metric: Literal["accuracy", "f1", "matthews"] | None = setting(
        None, "What stop_threshold and patience go by. Unset: matthews for cola, else accuracy."
    )
    label_names: tuple[str, ...] = setting(("0", "1"), "In order.", scope=Scope.MODEL, flag=False)
    has_text_pairs: bool | None = setting(None, "In the custom task's files.", flag=False)
    model_dir: Path = "runs/bert_classifier"
    num_train_examples: PositiveInt | None = 3668

    def validate(self) -> None:
        super().validate()
        self.require_effect(
            xnli_language=(self.task_name in ("xnli", None), "--task_name xnli"),
            **dict.fromkeys(_COLUMNS, (self.task_name in ("custom", None), "--task_name custom")),
        )

    @property
    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COLUMNS}
