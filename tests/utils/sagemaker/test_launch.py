"""Against a stand-in on loopback. None of this has run on AWS."""

import dataclasses
import io
import json
import tarfile
import typing

import pytest

from official.utils.errors import InputError, ZooError
from official.utils.flags.fields import Path, Paths
from official.utils.run.recipe import load_recipe
from official.utils.sagemaker import bundle, command
from official.utils.sagemaker.launch import with_outputs_kept
from tests import toy
from tests.helpers import ROOT, finish, python, write_mnist

ROLE = "arn:aws:iam::123456789012:role/train"
MNIST = "official.mnist.mnist_main"


def launch(*options, main=(MNIST,)):
    place = ["--role", ROLE, "--region", "us-west-2", "--checkpoint-path", "s3://bucket/runs/"]
    command.main([*place, "--instance-types", "ml.c5.xlarge", "ml.g5.xlarge", *options, *main])


def dry_run(capsys, *options, **main):
    launch("--dry-run", *options, **main)
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_two_jobs_start_and_their_bundle_trains_in_script_mode(aws, tmp_path, capsys):
    flags = ["--model=linear", "--mts=3", "--bs=8", "--xla", "False", "--keep_checkpoint_max=1"]
    launch("--wait", main=(MNIST, *flags, "--data_dir", "s3://data/mnist"))
    cpu, gpu = aws.jobs.values()
    assert gpu["AlgorithmSpecification"]["TrainingImage"].endswith("reference-zoo:2.22-gpu-py311")
    out = capsys.readouterr().out
    for name, job in aws.jobs.items():
        assert job["CheckpointConfig"]["S3Uri"] == f"s3://bucket/runs/{name}"
        assert f"{name}:s3://bucket/runs/{name}" in out.partition("tensorboard --logdir_spec")[2]

    # What SageMaker and its container do with the request, under a root of our own.
    values = {key: json.loads(value) for key, value in cpu["HyperParameters"].items()}
    assert (values["save_checkpoints_secs"], values["keep_checkpoint_max"]) == (300, "1")
    source = io.BytesIO(aws.objects[values["sagemaker_submit_directory"]])
    with tarfile.open(fileobj=source) as archive:
        archive.extractall(tmp_path / "code", filter="data")
    (channel,) = (each["ChannelName"] for each in cpu["InputDataConfig"])
    write_mnist(tmp_path / "input" / channel)
    own = {key: str(value) for key, value in values.items() if not key.startswith("sagemaker_")}
    words = [w for k, v in own.items() for w in (f"--{k}", v.replace("/opt/ml", str(tmp_path)))]
    env = {"SM_MODEL_DIR": tmp_path / "model", "SM_CHANNEL_DATA_DIR": tmp_path / "input" / channel}
    env |= {"SM_NUM_GPUS": "0", "SM_HOSTS": '["algo-1"]', "PYTHONPATH": ""}
    finish(python(values["sagemaker_program"], *words, cwd=tmp_path / "code", env=env))
    result = json.loads((tmp_path / "checkpoints/result.json").read_text())
    assert (result["global_step"], result["eval_examples"]) == (3, 13)
    assert list(tmp_path.glob("model/*/saved_model.pb"))


def test_a_dry_run_contacts_nothing(aws, monkeypatch, capsys):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    options = ["--spot", "--max-run", "600", "--instance-count", "3", "--volume-size", "70"]
    options += ["--channel", "training=s3://data/a", "--image", "mine:{device}-{py_version}"]
    main = [MNIST, "--save_checkpoints_steps", "5"]
    requests = dry_run(capsys, *options, "--py-versions", "py311", "py312", main=main)
    names = {each["TrainingJobName"] for each in requests + dry_run(capsys)}
    assert len(requests) == 4 and len(names) == 6 and not (aws.jobs or aws.objects)
    last = requests[-1]
    assert last["AlgorithmSpecification"]["TrainingImage"] == "mine:gpu-py312"
    assert last["EnableManagedSpotTraining"]
    assert last["HyperParameters"]["save_checkpoints_secs"] == '"None"'
    assert last["StoppingCondition"] == {"MaxRuntimeInSeconds": 600, "MaxWaitTimeInSeconds": 1200}
    assert list(last["ResourceConfig"].values()) == ["ml.g5.xlarge", 3, 70]
    assert last["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] == "s3://data/a/"
    assert json.loads(last["HyperParameters"]["model_dir"]) == last["CheckpointConfig"]["LocalPath"]


def test_max_wait_replaces_its_default(aws, capsys):
    request, _ = dry_run(capsys, "--spot", "--max-run", "600", "--max-wait", "700")
    assert request["StoppingCondition"]["MaxWaitTimeInSeconds"] == 700


def test_a_recipe_of_your_own_goes_into_the_bundle(aws, tmp_path, capsys):
    path = tmp_path / f"{'long_' * 20}toy.py"
    path.write_text((ROOT / "tests/toy.py").read_text())
    first, second = (each["TrainingJobName"] for each in dry_run(capsys, main=[str(path)]))
    assert first != second and len(first) <= 63
    with tarfile.open(fileobj=io.BytesIO(bundle.pack(str(path)))) as archive:
        assert {path.name, "official/utils/errors.py"} <= set(archive.getnames())
        assert "official/utils/weights/fast-cifar10/settings.json" in archive.getnames()


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        (["ml.g5.xlage"], [], "InstanceType cannot be 'ml.g5.xlage'; did you mean"),
        ([], ["--mlperf_org", "x" * 2500], "mlperf_org is 2502 long, and the limit is 2500"),
        (["--channel", "my data=s3://data"], [], "ChannelName is 'my data', and must match"),
        (["--channel", "s3://data"], [], "each --channel is NAME="),
        (["--volume-size", "-1"], [], "VolumeSizeInGB"),
        (["--role", "arn:train"], [], "is not an ARN"),
        (["--role", "nobody"], [], "role nobody cannot be looked up, so give its ARN.*NoSuch"),
        (["--resume", "old"], [], "--resume starts one job"),
        (["--resume", "s3://bucket/runs/old"], [], "takes the name of a job"),
        (["-t", "ml.c5.xlarge", "--resume", "old"], [], "old cannot be resumed.*not found"),
        (["-t", "ml.c5.xlarge", "--resume", "old"], ["--clean"], "would remove the checkpoints"),
        (["--py-versions", "py2"], [], "py311 and later"),
        (["--max-wait", "10"], [], "needs --spot"),
        (["--spot"], ["--clean"], "would lose its work"),
        ([], ["--export_dir", "s3://data/out"], "export_dir cannot be in S3"),
        ([], ["--data_dir", "s3://data/part-*"], "one S3 prefix"),
        ([], ["--model_dir", "x"], "a model_dir of its own"),
        ([], ["--batch_size", "many"], "batch_size should be"),
        ([], ["--bach_size", "1"], "did you mean 'batch_size'"),
    ],
)
def test_a_bad_request_starts_nothing(aws, options, flags, message):
    with pytest.raises(InputError, match=message):
        launch(*options, main=(MNIST, *flags))
    assert not (aws.jobs or aws.objects)


def test_throttling_is_retried_and_one_failure_leaves_the_others_running(aws, log):
    running = [{"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training"}] * 3
    aws.script = {
        ("Create", "c5"): [{"__type": "ThrottlingException", "message": "Rate exceeded"}],
        ("Create", "p3"): [{"__type": "ResourceLimitExceeded", "message": "no quota"}],
        ("Describe", "c5"): [{"TrainingJobStatus": "Failed", "FailureReason": "bad data"}],
        ("Describe", "g5"): running,
    }
    with pytest.raises(ZooError, match="2 of 3 jobs failed"):
        launch("ml.p3.2xlarge", "--wait", "--poll-seconds", "0.01")
    assert len(aws.jobs) == 2 and not running
    assert "no quota" in log.text and "failed: bad data" in log.text and ": Completed" in log.text


def test_a_role_is_looked_up_by_its_name(aws, capsys):
    assert dry_run(capsys, "--role", "nobody")[0]["RoleArn"].endswith(":000000000000:role/nobody")
    launch("--role", "train")
    job = next(iter(aws.jobs.values()))
    assert job["RoleArn"] == "arn:aws:iam::210987654321:role/service-role/train"
    assert job["AlgorithmSpecification"]["TrainingImage"].startswith("210987654321.dkr")


def test_only_a_folder_gets_a_slash(aws, capsys):
    def sent(request):
        return [each["DataSource"]["S3DataSource"]["S3Uri"] for each in request["InputDataConfig"]]

    aws.objects |= {f"s3://data/{key}": b"" for key in ("cifar/a", "v1.b/a", "ckpt-9.index")}
    uris = ["s3://data/cifar", "s3://data/v1.b", "s3://data/ckpt-9", "s3://private/cifar"]
    uris += ["s3://private/cifar.tar.gz"]
    options = [f"--channel=c{number}={uri}" for number, uri in enumerate(uris)]
    options += ["--channel=train_file=s3://private/part-"]
    guessed = sent(dry_run(capsys, *options)[0])
    assert [each.endswith("/") for each in guessed] == [True, False, True, True, False, False]
    launch(*options)
    listed = sent(next(iter(aws.jobs.values())))
    assert listed == ["s3://data/cifar/", "s3://data/v1.b/", "s3://data/ckpt-9", *guessed[3:]]


def test_every_path_of_every_family_is_an_input_or_is_kept():
    inputs = {"bert_config_file", "vocab_file", "labels_file", "teacher_dir", "pruned_dir"}
    inputs |= {"validation_labels", "image_dir"}
    mains = [path for path in ROOT.glob("official/**/*.py") if "\nrecipe = " in path.read_text()]
    assert len(mains) >= 9
    for path in mains:
        cls = load_recipe(".".join(path.relative_to(ROOT).with_suffix("").parts)).settings
        hints = typing.get_type_hints(cls, include_extras=True)
        paths = {name for name, hint in hints.items() if hint in (Path, Path | None, Paths)}
        outputs = paths - {"model_dir", "data_dir", *inputs, *cls.data_paths, *cls.source_paths}
        moved = with_outputs_kept(cls, dict.fromkeys(outputs, "out"))
        assert moved.pop("export_dir") == "/opt/ml/model/out"
        assert moved == dict.fromkeys(moved, "/opt/ml/checkpoints/out") and len(moved) >= 3


@pytest.mark.parametrize(
    ("path", "kept"),
    [
        ("../a", "/opt/ml/checkpoints/a"),
        ("~/a", "/opt/ml/checkpoints/a"),
        ("/opt/ml/models", "/opt/ml/checkpoints/opt/ml/models"),
        ("/opt/ml/output/data/a", "/opt/ml/output/data/a"),
        ("gs://bucket/a", "gs://bucket/a"),
    ],
)
def test_a_recipe_names_its_own_outputs_and_their_defaults_are_kept(path, kept):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Own(toy.recipe.settings):
        output_paths = ("plot",)
        plot: str = path

    assert with_outputs_kept(Own, {}).get("plot", path) == kept


@pytest.mark.slow
def test_a_job_keeps_its_outputs_and_another_resumes_it(aws, tmp_path, monkeypatch, capsys):
    def train(*options):
        """Starts a job, and does what its container would, with tmp_path for /opt/ml."""
        launch("-t", "ml.c5.xlarge", *options, main=())
        *_, job = aws.jobs.values()
        values = {key: str(json.loads(value)) for key, value in job["HyperParameters"].items()}
        own = {key: value for key, value in values.items() if not key.startswith("sagemaker_")}
        toy.recipe.main([f"--{k}={v.replace('/opt/ml', str(tmp_path))}" for k, v in own.items()])
        return job["TrainingJobName"], job["CheckpointConfig"]["S3Uri"]

    monkeypatch.setattr(command, "load_recipe", lambda module: toy.recipe)
    monkeypatch.setattr(bundle, "pack", lambda module: b"")
    monkeypatch.setenv("SM_MODEL_DIR", str(tmp_path / "model"))
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    main = [MNIST, "--export_dir=out", "--debug_dir=trace", "--mlperf_log=a.log", "--bld=logs"]
    first, folder = train(*main, "--mts=2")
    second, again = train("--resume", first, *main, "--mts=3")
    assert again == folder == f"s3://bucket/runs/{first}" and second != first
    assert json.loads((tmp_path / "checkpoints/result.json").read_text())["global_step"] == 3
    assert "Resuming toy from step 2" in capsys.readouterr().out
    assert not list((tmp_path / "code").iterdir())
    assert list(tmp_path.glob("model/out/*/saved_model.pb"))
    for name in ("trace/trace.json", "a.log", "logs/metric.log"):
        assert (tmp_path / "checkpoints" / name).exists()

    aws.script = {("Describe", second): [{"TrainingJobStatus": "Stopping"}]}
    with pytest.raises(InputError, match="has not ended"):
        launch("-t", "ml.c5.xlarge", "--resume", second)
    launch("-t", "ml.g5.xlarge", "--resume", second)
    assert [job["CheckpointConfig"]["S3Uri"] for job in aws.jobs.values()] == [folder] * 3
