"""Old programs, each in a process of its own. `make test-extras` runs these with the extra."""

import importlib.util
import os
import shutil

import pytest

from tests.helpers import ROOT, examples_in, finish, python

HAS_EXTRA = importlib.util.find_spec("tensorflow_estimator") is not None
needs_extra = pytest.mark.skipif(not HAS_EXTRA, reason="needs the extra; see `make test-extras`")
LOSS_AT_STEP_6 = 3.2857366
"""What TensorFlow 1.15.5 and 2.15.1 both print for programs/line.py."""

NOTEBOOK = """
import official.legacy.v1
import tensorflow as tf

for code in "tf.contrib.rnn", "from tensorflow.contrib import crf", "tf.contrib.layers.batch_norm":
    try:
        exec(code)
    except (AttributeError, ImportError) as error:
        print(error)
try:
    from tensorflow.examples.tutorials.mnist import input_data
except ModuleNotFoundError as error:
    print(error)
import tf_slim
print(tf_slim.batch_norm(tf.ones([2, 3]), is_training=tf.placeholder(tf.bool, [])).shape)

import os
from tensorflow.contrib.data.python.ops import threadpool
strategy = tf.contrib.distribute.MirroredStrategy(num_gpus=0)
print(tf.estimator.RunConfig(train_distribute=strategy).is_chief)
os.environ["TF_CONFIG"] = '{"cluster": {"chief": ["a"]}, "task": {"type": "chief", "index": 0}}'
tf.estimator.RunConfig(train_distribute=strategy)
"""


def legacy(*arguments, **options):
    return python("-m", "official", "legacy", *arguments, **options)


@pytest.mark.skipif(HAS_EXTRA, reason="is about an environment without the extra")
def test_without_the_extra_it_says_how_to_install_it():
    assert finish(legacy("tests/extras/programs/line.py"), 2)[1].endswith(
        "pip install '.[legacy]'\n"
    )


@needs_extra
def test_a_program_for_1_x_resumes_old_model_dirs_and_exports(tmp_path):
    processes = {}
    for version in ("1_15", "2_15"):
        folder = shutil.copytree(ROOT / f"tests/stored/estimator_{version}", tmp_path / version)
        program = ["line.py"] if version == "1_15" else ["-m", "line"]
        processes[folder] = legacy("--v1", *program, folder, 6, cwd=ROOT / "tests/extras/programs")
    for folder, process in processes.items():
        start, loss = finish(process)[0].splitlines()
        assert start == "from step 3"
        assert float(loss.removeprefix("loss ")) == pytest.approx(LOSS_AT_STEP_6, abs=1e-5)
        assert list(folder.glob("export/*/saved_model.pb"))


@needs_extra
def test_the_manuals_wide_and_deep_goes_through_the_three_steps(tmp_path):
    old, new = (block for block in examples_in("porting.md") if '"runs/old"' in block)
    (tmp_path / "old.py").write_text(old)
    finish(legacy("old.py", cwd=tmp_path))
    check = "print(np.std(stored['old']) > 0.1, estimator.evaluate(lambda: data)['accuracy'] > 0.8)"
    assert finish(python("-c", new + check, cwd=tmp_path))[0] == "True True\n"


TRAIN_ON_IRIS = """
from sklearn.datasets import load_iris
x, y = load_iris(return_X_y=True)
data = lambda: tf.data.Dataset.from_tensors(({"x": x.astype("float32")}, y))
config = tf.estimator.RunConfig(tf_random_seed=0)
estimator = tf.estimator.Estimator(model_fn, "run", config, {"units": 32})
print(estimator.train(lambda: data().repeat(100)).evaluate(data)["accuracy"] > 0.9)
"""


@needs_extra
def test_the_manuals_model_fn_for_tensorflow_1_learns(tmp_path):
    (tmp_path / "old.py").write_text(examples_in("porting.md")[2] + TRAIN_ON_IRIS)
    assert finish(legacy("--v1", "old.py", cwd=tmp_path))[0] == "True\n"


@needs_extra
def test_a_program_gets_its_own_official_and_a_notebook_its_errors(tmp_path):
    notebook = python("-c", NOTEBOOK)
    (tmp_path / "models/official/resnet").mkdir(parents=True)
    (tmp_path / "models/official/__init__.py").write_text("WHOSE = 'theirs'")
    (tmp_path / "models/official/resnet/main.py").write_text(
        "import official, sys, tensorflow as tf\n"
        "print(official.WHOSE, sys.argv[1:], tf.estimator.ModeKeys.TRAIN)\n"
        "tf.placeholder"
    )
    arguments = ("models/official/resnet/main.py", "--v1", "-m", "--", "x")
    env = {"PYTHONPATH": os.fspath(tmp_path / "models")}
    own = python("-PE", "-m", "official", "legacy", *arguments, cwd=tmp_path, env=env)
    out, err = finish(own, 1)
    assert out == "theirs ['--v1', '-m', '--', 'x'] train\n" and "Give --v1" in err
    out, err = finish(notebook, 1)
    rnn, crf, norm, mnist, *others = out.splitlines()
    assert mnist.startswith("tensorflow.examples has been removed") and "keras.datasets" in mnist
    assert rnn.endswith("Use tf.nn.rnn_cell") and "tfa.text.crf_log_likelihood" in crf
    assert norm.endswith("Use tf_slim.batch_norm") and others == ["(2, 3)", "True"]
    assert "cannot run a distribution strategy on a cluster" in err
