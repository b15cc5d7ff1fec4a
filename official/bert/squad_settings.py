"""The settings of run_squad."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from official.bert.settings import FineTuningSettings
from official.utils import InputError, setting
from official.utils.flags.run_settings import free
from official.utils.flags.settings import Path


@dataclass(frozen=True, kw_only=True)
class SquadSettings(FineTuningSettings):
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir", "train_file", "predict_file")
    remembered: ClassVar[tuple[str, ...]] = (
        "n_best_size",
        "max_answer_length",
        "null_score_diff_threshold",
    )

    train_file: Path | None = free(None, "SQuAD JSON to train on.")
    predict_file: Path | None = free(None, "SQuAD JSON to answer, and to score if it has answers.")
    data_dir: Path | None = free(
        None, "In place of those two, a folder with train-v1.1.json and dev-v1.1.json, or v2.0."
    )
    doc_stride: PositiveInt = setting(128, "Tokens from the start of one window to the next.")
    max_query_length: PositiveInt = setting(64, "Longer questions are truncated.")
    version_2_with_negative: bool = setting(False, "Some questions have no answer.")
    n_best_size: Annotated[int, Field(ge=1, le=1000)] = free(20, "Answers kept for each question.")
    max_answer_length: PositiveInt = free(30, "Tokens in an answer, at most.")
    null_score_diff_threshold: float = free(
        0.0, "Give no answer when that scores this much above the best one."
    )
    verbose_logging: bool = free(False, "Name each question whose answer_start was corrected.")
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

    def require_room_for_passage(self) -> None:
        if self.max_seq_length <= self.max_query_length + 3:
            raise InputError(
                f"max_seq_length {self.max_seq_length} leaves no room for a passage beside "
                f"max_query_length {self.max_query_length} and 3 marks"
            )
