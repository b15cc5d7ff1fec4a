"""The settings of run_squad."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from official.bert import pretrained
from official.bert.settings import FineTuningSettings
from official.utils import InputError, setting
from official.utils.flags.fields import Path, free


@dataclass(frozen=True, kw_only=True)
class SquadSettings(FineTuningSettings):
    """The settings of run_squad."""

    help_topic: ClassVar[str] = "Questions and answers"
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_file", "predict_file")
    evaluation_settings: ClassVar[tuple[str, ...]] = (
        "n_best_size",
        "max_answer_length",
        "null_score_diff_threshold",
    )

    train_file: Path | None = free(None, "Train on this SQuAD JSON file.")
    predict_file: Path | None = free(
        None,
        "Answer the questions in this SQuAD JSON file, and score the answers if it has the right "
        "ones.",
    )
    data_dir: Path | None = free(
        None,
        "A folder with train-v1.1.json and dev-v1.1.json, or their v2.0, in place of train_file "
        "and predict_file.",
    )
    doc_stride: PositiveInt = setting(
        128, "Start each window of a long passage this many tokens after the one before."
    )
    max_query_length: PositiveInt = setting(64, "Cut questions off after this many tokens.")
    version_2_with_negative: bool = setting(
        False, "Allow for questions that have no answer, as SQuAD 2.0 has."
    )
    n_best_size: Annotated[int, Field(ge=1, le=1000)] = free(
        20, "How many candidate answers to keep for each question."
    )
    max_answer_length: PositiveInt = free(30, "Give answers of at most this many tokens.")
    null_score_diff_threshold: float = free(
        0.0, "Give no answer when the score for none exceeds the best answer's by more than this."
    )
    verbose_logging: bool = free(
        False, "Print the id of each question whose answer_start had to be corrected."
    )
    model_dir: Path = "runs/bert_squad"
    max_seq_length: Annotated[int, Field(ge=5)] = 384
    num_train_examples: PositiveInt | None = 87_599

    def validate(self) -> None:
        super().validate()
        self.require_effect(
            null_score_diff_threshold=(
                self.version_2_with_negative or not self.do_train,  # it may come from the run
                "version_2_with_negative",
            ),
            data_dir=(not (self.train_file and self.predict_file), "no train_file or predict_file"),
        )

    def implied(self, *, in_model_dir: bool) -> Mapping[str, Any]:
        """The architecture comes from the model that the run starts from."""
        return pretrained.implied(self, in_model_dir=in_model_dir)

    def require_room_for_passage(self) -> None:
        marks = 4 if self.bert_config and self.bert_config.variant.endswith("roberta") else 3
        if self.max_seq_length <= self.max_query_length + marks:
            raise InputError(
                f"max_seq_length {self.max_seq_length} leaves no room for a passage beside "
                f"max_query_length {self.max_query_length} and {marks} marks"
            )
