import json

import pytest
import tensorflow as tf
from absl import flags

from official.resnet.cifar10_main import Cifar10Settings
from official.resnet.classifier.settings import ResNetSettings
from official.utils import InputError
from official.utils.flags import command_line


def parse(*arguments):
    words = [str(each) for each in arguments]
    return Cifar10Settings.create(command_line.overrides_from_arguments(Cifar10Settings, words))


def test_the_defaults_are_those_of_r1_13():
    settings = parse()
    assert (settings.resnet_size, settings.resnet_version, settings.batch_size) == (56, 1, 128)
    assert (settings.total_steps, settings.steps_between_evals) == (182 * 390, 3900)
    assert (settings.data_dir, settings.use_tpu, settings.weight_decay) == (None, False, 2e-4)


def test_each_source_overrides_the_one_before(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("recipe: r1.8\nresnet_size: 20\nbatch_size: 64\nseed: 1\nmomentum: 0.5\n")
    settings = parse("--seed=0", "--config_file", config, "--params_override", "bs=32,seed=2")
    assert (settings.train_epochs, settings.resnet_size) == (250, 20)
    assert (settings.batch_size, settings.seed, settings.momentum) == (32, 0, 0.5)


@pytest.mark.parametrize(
    ("arguments", "name", "value"),
    [
        ("--version 2", "resnet_version", 2),
        ("-v 2", "resnet_version", 2),
        ("-rs=20", "resnet_size", 20),
        ("--num_gpus -1", "num_gpus", -1),
        ("--multi_gpu", "multi_gpu", True),
        ("--allow_soft_placement False", "allow_soft_placement", False),
        ("--noallow_soft_placement", "allow_soft_placement", False),
        ("-synth false --clean", "use_synthetic_data", False),
        ("--clean True", "clean", True),
        ("--hooks A B --clean", "hooks", ("A", "B")),
        ("--hooks=A,B", "hooks", ("A", "B")),
        ("--train_epochs 0.5", "total_steps", 195),
        ("--params_override decay_points=[0.5,0.9],wd=1e-3", "decay_points", (0.5, 0.9)),
        ('--params_override {"wd":1e-3}', "weight_decay", 1e-3),
        ("--model_dir 2024", "model_dir", "2024"),
    ],
)
def test_spellings(arguments, name, value):
    assert getattr(parse(*arguments.split()), name) == value


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--resnet_sise 20", "unknown flag --resnet_sise; did you mean 'resnet_size'"),
        ("--params_override batchsize=2", "'batchsize'; did you mean 'batch_size'"),
        ("--params_override bs=2,batch_size=4", "batch_size is given twice"),
        ("--params_override batch_size=true", "batch_size should be a valid integer"),
        ("--resnet_size 21", "6n\\+2, such as 20 or 26"),
        ("--resnet_size 2", "6n\\+2"),
        ("--batch_size 0", "batch_size should be greater than 0"),
        ("--batch_size many", "batch_size should be a valid integer"),
        ("--dtype fp64", "dtype should be 'fp32', 'fp16' or 'bf16'"),
        ("--weight_decay nan", "weight_decay should be a finite number"),
        ("--stop_threshold 93", "is a fraction"),
        ("--recipe fastest", "unknown recipe 'fastest'; known: fast, fast93, r1.8"),
        ("--bigquery_data_set x", "not accepted: nothing is uploaded"),
        ("--image_bytes_as_serving_input", "predict_bytes"),
        ("--clean --eval_only", "clean would remove"),
        ("--config_file absent.yaml", "absent.yaml: no such file"),
        ("--batch_size", "Missing value"),
        ("stray", "unexpected argument 'stray'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        parse(*arguments.split())


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("batch_size", "064", 64),
        ("distribution_strategy", "off", "off"),
        ("train_steps", "1e5", 100_000),
        ("model_dir", "1.10", "1.10"),
        ("model_dir", "2024_01", "2024_01"),
        ("model_dir", "no", "no"),
        ("clean", "yes", True),
    ],
)
def test_a_config_value_takes_the_type_of_its_setting(tmp_path, name, text, value):
    (config := tmp_path / "config.yaml").write_text(f"{name}: {text}")
    ways = [("--config_file", config), ("--params_override", f"{name}={text}")]
    ways += [("--params_override", f"{{{name}: {text}}}")]
    assert [parse(*way)[name] for way in ways] == [value] * 3


def test_a_time_of_day_is_no_number_of_steps():
    with pytest.raises(InputError, match="train_steps should be a valid integer.*'1:30'"):
        parse("--params_override", "train_steps=1:30")


TEXT = "# réglages\nresnet_size: 20\nweight_decay: 1e-3\n"
JSON = json.dumps({"resnet_size": 20, "weight_decay": 1e-3}, indent="\t")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.yaml", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("notepad.yaml", TEXT.encode("utf-16")),
        ("tabs.json", JSON.encode("utf-8-sig")),
        ("powershell.JSON", JSON.encode("utf-16")),
    ],
)
def test_config_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    settings = parse("--config_file", tmp_path / name)
    assert (settings.resnet_size, settings.weight_decay) == (20, 1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("seed: 1\n  batch_size: 2\n", "line 2"),
        ("seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("- seed", "expected settings as"),
        ("hooks: " + "[" * 5000, "nested more than"),
        ("a: &a [1]\nb: [*a, *a]", "line 2: an alias"),
        ("#" * 2**20 + "\n", "over the limit"),
        ("sead: 1", "did you mean 'seed'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(InputError, match=f"bad.yaml.*{message}"):
        parse("--config_file", tmp_path / "bad.yaml")


def test_params_as_upstream_wrote_them():
    params = {"resnet_size": 32, "data_format": "channels_last", "batch_size": 128}
    params |= {"resnet_version": 2, "loss_scale": 1, "dtype": tf.float16, "fine_tune": False}
    assert Cifar10Settings.create(params)["dtype"] == "fp16"


def test_flags_that_a_program_set_count_as_given():
    values = flags.FlagValues()
    command_line.define_flags(ResNetSettings, values)  # whose defaults are not CIFAR-10's
    values.set_default("batch_size", 64)
    values.set_default("seed", 1)
    values(["main", "--rs=8", "--params_override=seed=2"])
    overrides = command_line.overrides_from_flags(Cifar10Settings, values)
    assert overrides == {"batch_size": 64, "resnet_size": "8", "seed": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model_dir: café\n".encode("cp1252"), "save the file as UTF-8"),
        (b"batch_size: 8\n---\n", "expected a single document"),
        (b"clean: !!bool 2", "does not fit the tag"),
    ],
)
def test_a_config_file_that_cannot_be_read_says_why(tmp_path, content, message):
    (config := tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        parse("--config_file", config)
