"""Whether QANet can learn 200 questions by heart. A model that cannot has a fault.

    python -m benchmarks.qanet_memory --data_path SQUAD_DIR --recipe small --model_dir RUN_DIR

They are the first of the training set, so each passage has several, and knowing the passage is not
enough. The flags are those of qanet_main. It stops at 90 F1, and fails if it does not get there.
"""

import sys
import tempfile
from pathlib import Path

from official.qanet.qanet_main import recipe
from official.utils import files
from official.utils.data import squad
from official.utils.flags import command_line
from official.utils.logs import console

QUESTIONS, TARGET = 200, 0.9


def main() -> None:
    with console.program(), tempfile.TemporaryDirectory() as folder:
        given = command_line.overrides_from_arguments(recipe.settings, sys.argv[1:])
        source = files.join(given.pop("data_dir", "."), "train-v1.1.json")
        paragraphs = [
            {
                "context": each.passage,
                "qas": [
                    {
                        "id": each.id,
                        "question": each.text,
                        "answers": [{"text": t, "answer_start": at} for t, at in each.answers],
                    }
                ],
            }
            for each in squad.read(source)[:QUESTIONS]
        ]
        path = str(Path(folder, "seen.json"))
        files.write_json(path, {"data": [{"paragraphs": paragraphs}]})
        length = {"train_steps": 1000, "steps_per_eval": 30, "stop_threshold": TARGET}
        result = recipe.run(length | given | {"train_file": path, "predict_file": path})
    raise SystemExit(result["stop_reason"] != "threshold")


if __name__ == "__main__":
    main()
