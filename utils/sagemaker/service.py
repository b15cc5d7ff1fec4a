"""Makes the calls to AWS. A failure of one job does not affect the others."""

import contextlib
import logging
import time
from collections.abc import Iterable, Sequence

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from official.utils import files
from official.utils.errors import InputError, ZooError, first_line
from official.utils.sagemaker.launch import Request

_log = logging.getLogger(__name__)

ATTEMPTS = 8
"""How often botocore tries a throttled or disconnected call, with exponential back-off."""
_LOST_AFTER_POLLS = 5
_ENDED = ("Completed", "Failed", "Stopped")
_AWS_ERRORS = (BotoCoreError, ClientError)


class Service:
    def __init__(self, region: str) -> None:
        config = Config(retries={"mode": "standard", "total_max_attempts": ATTEMPTS})
        try:
            session = boto3.Session(region_name=region)
            self._s3, self._jobs, self._iam = (
                session.client(name, config=config) for name in ("s3", "sagemaker", "iam")
            )
        except BotoCoreError as error:
            raise ZooError(f"AWS cannot be used: {first_line(error)}") from None
        self.faults: dict[str, str] = {}
        """Maps a job's name to the reason why it did not start or complete."""

    def role_arn(self, name: str) -> str:
        """Looks a role up, since its ARN may hold a path, such as service-role/."""
        failure = f"the role {name} cannot be looked up, so give its ARN"
        with files.as_input_error(failure, *_AWS_ERRORS):
            return str(self._iam.get_role(RoleName=name)["Role"]["Arn"])

    def run_folder_of(self, name: str) -> str:
        """Returns the S3 URI of the checkpoints of a job that has ended."""
        with files.as_input_error(f"the job {name} cannot be resumed", *_AWS_ERRORS):
            job = self._jobs.describe_training_job(TrainingJobName=name)
        if job["TrainingJobStatus"] not in _ENDED:
            raise InputError(f"the job {name} has not ended, and two jobs cannot share a folder")
        if "CheckpointConfig" not in job:
            raise InputError(f"the job {name} kept no checkpoints, so it cannot be resumed")
        return str(job["CheckpointConfig"]["S3Uri"])

    def which_are_folders(self, uris: Iterable[str]) -> dict[str, bool]:
        """Tells whether each URI has keys below it. One that cannot be listed is left out."""
        found = {}
        for uri in uris:
            bucket, _, key = f"{uri.rstrip('/')}/".removeprefix("s3://").partition("/")
            with contextlib.suppress(*_AWS_ERRORS):  # perhaps only the job's role may read it
                listed = self._s3.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
                found[uri] = bool(listed.get("KeyCount"))
        return found

    def upload(self, content: bytes, uri: str) -> None:
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        try:
            self._s3.put_object(Bucket=bucket, Key=key, Body=content)
        except _AWS_ERRORS as error:
            raise ZooError(f"cannot write {uri}, so no job started: {first_line(error)}") from None

    def start(self, request: Request) -> bool:
        name = request["TrainingJobName"]
        try:
            self._jobs.create_training_job(**request)
        except self._jobs.exceptions.ResourceInUse:
            pass  # the name is new, so this was a retry after a lost reply
        except _AWS_ERRORS as error:
            self._fail(name, f"did not start: {first_line(error)}")
            return False
        _log.info("Started %s", name)
        return True

    def wait(self, names: Sequence[str], poll_seconds: float) -> None:
        states, misses = dict.fromkeys(names, ""), dict.fromkeys(names, 0)
        while states:
            for name in list(states):
                try:
                    job = self._jobs.describe_training_job(TrainingJobName=name)
                except _AWS_ERRORS as error:
                    misses[name] += 1
                    if misses[name] == _LOST_AFTER_POLLS:
                        self._fail(name, f"may still be running: {first_line(error)}")
                        del states[name]
                    continue
                misses[name], status = 0, job["TrainingJobStatus"]
                state = job.get("SecondaryStatus", status)
                if status in ("Failed", "Stopped"):
                    self._fail(name, f"{status.lower()}: {job.get('FailureReason', state)}")
                elif state != states[name]:
                    _log.info("%s: %s", name, state)
                states[name] = state
                if status in _ENDED:
                    del states[name]
            time.sleep(poll_seconds if states else 0)

    def _fail(self, name: str, reason: str) -> None:
        self.faults[name] = reason
        _log.warning("%s %s", name, reason)
