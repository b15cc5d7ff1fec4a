import pytest

from official.mnist import mnist_main


@pytest.mark.slow
def test_the_linear_model_reaches_91_percent(real_data, tmp_path):
    settings = {"model": "linear", "data_dir": real_data("mnist"), "model_dir": tmp_path}
    result = mnist_main.recipe.run(settings)
    assert result["eval_examples"] == 10_000
    assert result["metrics"]["accuracy"] >= 0.91


@pytest.mark.slow
def test_the_cnn_learns(real_data, tmp_path):
    settings = {"data_dir": real_data("mnist"), "model_dir": tmp_path, "max_eval_steps": 25}
    result = mnist_main.recipe.run(settings | {"train_steps": 60, "batch_size": 40})
    assert result["metrics"]["accuracy"] > 0.85
