import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest


class StandIn(BaseHTTPRequestHandler):
    """S3's PutObject and ListObjectsV2, IAM's GetRole, and SageMaker's calls for training jobs."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.server.objects[f"s3:/{self.path}"] = self.body()
        self.answer(200, None)

    def do_GET(self):
        bucket, _, query = self.path.partition("?")
        if bucket == "/private":
            return self.answer(403, "<Error><Code>AccessDenied</Code></Error>")
        prefix = f"s3:/{bucket}/{parse_qs(query).get('prefix', [''])[0]}"
        count = int(any(key.startswith(prefix) for key in self.server.objects))
        self.answer(200, f"<ListBucketResult><KeyCount>{count}</KeyCount></ListBucketResult>")

    def get_role(self):
        if parse_qs(self.body().decode())["RoleName"] != ["train"]:
            error = "<Error><Code>NoSuchEntity</Code></Error>"
            return self.answer(404, f"<ErrorResponse>{error}</ErrorResponse>")
        role = "<Role><Arn>arn:aws:iam::210987654321:role/service-role/train</Arn></Role>"
        self.answer(
            200, f"<GetRoleResponse><GetRoleResult>{role}</GetRoleResult></GetRoleResponse>"
        )

    def do_POST(self):
        if "X-Amz-Target" not in self.headers:
            return self.get_role()
        server, request = self.server, json.loads(self.body())
        name = request["TrainingJobName"]
        action = self.headers["X-Amz-Target"].removeprefix("SageMaker.")
        for (kind, part), replies in server.script.items():
            if action.startswith(kind) and part in name and replies:
                reply = replies.pop(0)
                return self.answer(400 if "__type" in reply else 200, reply)
        if action == "CreateTrainingJob":
            server.jobs[name] = request
        if name not in server.jobs:
            return self.answer(400, {"__type": "ValidationException", "message": "not found"})
        state = {"TrainingJobArn": name, "TrainingJobStatus": "Completed"}
        self.answer(200, server.jobs[name] | state)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, status, content):
        body = (json.dumps(content) if isinstance(content, dict) else content or "").encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """`script` maps (action, part of a job's name) to the replies that come before the usual."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.objects, server.jobs, server.script = {}, {}, {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
    server.server_close()
