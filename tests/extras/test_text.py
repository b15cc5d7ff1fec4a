"""The signature that takes strings, in a process of its own, since it loads further ops."""

import importlib.util

import pytest

from tests.helpers import finish, python

PROGRAM = """
import pathlib, sys
from official.bert import run_classifier
from official.utils import predict
from official.utils.commands import export, run_exports
from tests import bert
from unittest import mock
from official.bert.serving import text_signature
import tensorflow as tf

root = pathlib.Path(sys.argv[1])
pairs = [("The CAFÉ\\u00a0is good?", "playing " * 9), ("film 好 is\\u200b " * 9, "")]
pairs += [("", "x" * 101)]
rows = [f"{a}\\t{b}\\t{n % 2}" for n, (a, b) in enumerate([*pairs, ("a [MASK]", "b")])]
for name in ("train", "dev"):
    (root / f"{name}.tsv").write_text("\\n".join(["text\\ttext_pair\\tlabel", *rows]))
given = {
    "task_name": "custom", "data_dir": root, "output_dir": root / "run", "max_seq_length": 16,
    "init_checkpoint": bert.write_hugging_face(root / "model"), "do_train": True, "do_eval": True,
    "train_steps": 1, "batch_size": 2,
}
run_classifier.recipe.run(given)
with mock.patch.object(text_signature, "signatures", return_value={}):  # as without the extra
    run_classifier.recipe.run(given | {"output_dir": root / "early"})
assert "predict_text" not in run_exports.load(str(root / "early")).signatures
assert "predict_text" in export.write_saved_model(str(root / "early"), str(root / "later"))
model = run_exports.load(str(root / "run"))
first, second = map(tf.constant, zip(*pairs))
served = model.signatures["predict_text"](text=first, text_pair=second)
for row, shares in zip(predict(root / "run", pairs), served["probabilities"].numpy()):
    print(abs(row["probability"] - shares.max()) < 1e-6)
print(served["input_mask"].numpy().sum(1))
"""


@pytest.mark.skipif(
    importlib.util.find_spec("tensorflow_text") is None,
    reason="needs the extra `text`; see `make test-extras`",
)
def test_the_export_takes_strings_and_names_a_text_that_it_reads_otherwise(tmp_path):
    out, err = finish(python("-c", PROGRAM, tmp_path))
    assert out == "True\nTrue\nTrue\n[26 29  4]\n"
    assert "for 1 of 6 texts, such as 'a [MASK]'" in err
