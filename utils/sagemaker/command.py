"""Starts a SageMaker training job for each instance type and Python version. Never run on AWS.

Flags after MODULE are the main's own. AWS has no container image with TensorFlow 2.22, so you
must build and push one: see docs/sagemaker.md.

An s3:// folder gets a closing /, so that cifar does not match cifar100. In a bucket that cannot be
listed, a path is a folder unless it has an extension or its setting ends in _file. All requests are
checked before any is sent, and a throttled call is tried 8 times.
"""

import argparse
import dataclasses
import importlib.util
import json
import logging
import re
import shlex
from collections.abc import Sequence
from typing import Any

from official import _arguments
from official.utils.errors import InputError, ZooError
from official.utils.flags import command_line
from official.utils.run.recipe import load_recipe
from official.utils.sagemaker import bundle
from official.utils.sagemaker.launch import Launch, warn_of_local_data, with_outputs_kept

_log = logging.getLogger(__name__)

_UNKNOWN_ACCOUNT = "0" * 12


def _launch_of(options: argparse.Namespace, module: str, flags: Sequence[str]) -> Launch:
    """Checks the command line, and returns its jobs. It does not contact AWS."""
    if not options.poll_seconds > 0:
        raise InputError("--poll-seconds must be positive")
    cls = load_recipe(module).settings
    settings = command_line.overrides_from_arguments(cls, flags)
    cls.converted(cls.canonical(settings))  # how they fit together may depend on the channels
    warn_of_local_data(cls, settings)
    settings = with_outputs_kept(cls, settings)
    channels = dict(each.partition("=")[::2] for each in options.channel)
    if len(channels) < len(options.channel) or not all(channels.values()):
        raise InputError("each --channel is NAME=s3://..., with a name of its own")
    given: dict[str, Any] = dict(vars(options), module=module, settings=settings, channels=channels)
    given["image"] = options.image or _arguments.SAGEMAKER_IMAGE
    if re.fullmatch(r"[\w+=,.@-]{1,64}", options.role):  # a name, which AWS will turn into an ARN
        given["role"] = f"arn:aws:iam::{_UNKNOWN_ACCOUNT}:role/{options.role}"
    if options.resume is not None:
        if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}", options.resume):
            raise InputError(f"--resume takes the name of a job; got {options.resume!r}")
        given["resume_uri"] = f"{options.checkpoint_path.rstrip('/')}/{options.resume}"
    return Launch(**{f.name: given[f.name] for f in dataclasses.fields(Launch) if f.name in given})


def main(arguments: Sequence[str]) -> None:
    options = _arguments.parse("sagemaker", arguments)
    module, flags = options.module, options.flags
    if not importlib.util.find_spec("boto3"):
        raise InputError("this command needs boto3: install the extra, as in '.[sagemaker]'")
    from official.utils.sagemaker import limits, service

    launch = _launch_of(options, module, flags)
    requests, source = limits.checked(launch.requests()), bundle.pack(module)
    role_is_a_name = launch.role != options.role
    if not options.dry_run:  # the requests are valid, so now ask AWS for what was assumed
        aws = service.Service(launch.region)
        launch = dataclasses.replace(
            launch,
            role=aws.role_arn(options.role) if role_is_a_name else launch.role,
            resume_uri=options.resume and aws.run_folder_of(options.resume),
            is_folder=aws.which_are_folders(launch.inputs.values()),
        )
        requests = limits.checked(launch.requests())
    elif role_is_a_name:
        _log.warning("a dry run does not look the role up, and shows account %s", _UNKNOWN_ACCOUNT)
    if not options.image:
        images = {each["AlgorithmSpecification"]["TrainingImage"] for each in requests}
        _log.warning(
            "AWS has no image with TensorFlow 2.22. You must have pushed %s, or give --image; "
            "docs/sagemaker.md says how to build one",
            " and ".join(sorted(images)),
        )
    if options.dry_run:
        print(json.dumps(requests, indent=2))
        return
    aws.upload(source, launch.bundle_uri)
    started = [each["TrainingJobName"] for each in requests if aws.start(each)]
    if started:
        folders = ",".join(f"{name}:{launch.resume_uri or launch.uri(name)}" for name in started)
        viewer = ["env", f"AWS_REGION={launch.region}", "tensorboard", "--logdir_spec", folders]
        print(f"To follow them in TensorBoard: {shlex.join(viewer)}", flush=True)
    try:
        aws.wait(started if options.wait else [], options.poll_seconds)
    except KeyboardInterrupt:
        _log.warning("the jobs keep running; stop them with `aws sagemaker stop-training-job`")
        raise
    if aws.faults:
        raise ZooError(f"{len(aws.faults)} of {len(requests)} jobs failed: {', '.join(aws.faults)}")
