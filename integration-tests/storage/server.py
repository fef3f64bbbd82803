"""moto's S3 server on loopback, with the bucket `lab` and faults that a test can order.

Usage: server.py s3|gcp FOLDER

It writes the credentials `right` and `wrong` into FOLDER, and prints its URL.
Then each line of standard input, a JSON list of a method of `Server` and its arguments, is answered
with one line. It ends with its input.

For `s3`, moto checks each request's signature. Google's XML API has the same calls for objects,
listings and uploads in parts, so for `gcp` this checks the signed token and moto does the rest.
"""

import base64
import json
import logging
import re
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from moto import settings
from moto.core import DEFAULT_ACCOUNT_ID
from moto.iam.models import iam_backends
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

BUCKET = "lab"
POLICY = {
    "Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "*"}],
}


class Server:
    def __init__(self, provider: str, folder: Path) -> None:
        self.moto = create_backend_app("s3")
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.bucket = self.backend.create_bucket(BUCKET, "us-east-1")
        self.public_key: rsa.RSAPublicKey | None = None
        self.secrets = self.aws_keys(folder) if provider == "s3" else self.google_keys(folder)
        self.lock = threading.Lock()
        self.seen: list[str] = []
        self.fault_period = 0
        self.status = 0
        self.hold("^$", 0)
        self.port = 0
        self.start()

    def aws_keys(self, folder: Path) -> list[str]:
        iam = iam_backends[DEFAULT_ACCOUNT_ID]["aws"]
        iam.create_user("us-east-1", "trainer")
        iam.put_user_policy("trainer", "all", json.dumps(POLICY))
        key = iam.create_access_key("trainer")
        settings.INITIAL_NO_AUTH_ACTION_COUNT = 0
        secrets = {"right": key.secret_access_key, "wrong": key.secret_access_key[::-1]}
        for name, secret in secrets.items():
            lines = f"aws_access_key_id = {key.access_key_id}\naws_secret_access_key = {secret}"
            (folder / name).write_text(f"[default]\n{lines}\n")
        return [key.access_key_id, *secrets.values()]

    def google_keys(self, folder: Path) -> list[str]:
        secrets = []
        for name in ["wrong", "right"]:
            key = rsa.generate_private_key(65537, 2048)
            self.public_key = key.public_key()
            pem = key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            ).decode()
            account = {"private_key": pem, "private_key_id": name, "client_email": "a@example.com"}
            (folder / name).write_text(json.dumps({"type": "service_account", **account}))
            secrets.append(pem.splitlines()[5])
        return secrets

    def __call__(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        request = Request(environ)
        line = f"{request.method} {request.full_path}"
        with self.lock:
            self.seen.append(line)
            number = len(self.seen)
            self.to_hold -= bool(re.search(self.pattern, line))
            is_held = self.to_hold == 0 and not self.held
            self.held |= is_held
        if is_held:
            self.released.wait()
        with self.lock:
            response = self.answer(request, number)
        return response(environ, start)

    def answer(self, request: Request, number: int) -> Response:
        authorization = request.headers.get("Authorization", "")
        is_faulty = self.fault_period > 0 and number % self.fault_period == 0
        if self.status or (is_faulty and number % 2):
            request.get_data()
            return Response("<html>Try again later</html>", self.status or 503)
        if not authorization or not self.accepts_token(request):
            # Real servers also repeat parts of the request.
            body = f"<Error><Code>AccessDenied</Code><Message>{authorization}</Message></Error>"
            return Response(body, 403)
        response = Response.from_app(self.moto, request.environ, buffered=True)
        if is_faulty and request.method == "GET" and response.status_code < 300:
            # The connection ends before the length that the header gives.
            whole = response.get_data()
            response.response = [whole[: len(whole) // 2]]
        return response

    def accepts_token(self, request: Request) -> bool:
        if self.public_key is None:
            return True
        token = request.environ["HTTP_AUTHORIZATION"].removeprefix("Bearer ")
        signed, _, signature = token.rpartition(".")
        if signature not in self.secrets:
            self.secrets.append(signature)
        try:
            raw = base64.urlsafe_b64decode(signature + "==")
            self.public_key.verify(raw, signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        except InvalidSignature:
            return False
        return True

    def start(self) -> None:
        self.http = make_server("127.0.0.1", self.port, self, threaded=True)
        self.port = self.http.server_port
        threading.Thread(target=self.http.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        """Refuses connections until `start`. The objects stay."""
        self.http.shutdown()
        self.http.socket.close()

    def hold(self, pattern: str, count: int) -> None:
        """Keeps the request waiting that is the `count`th from now to match."""
        self.pattern, self.to_hold, self.held = pattern, count or -1, False
        self.released = threading.Event()

    def is_holding(self) -> bool:
        return self.held

    def release(self) -> None:
        self.released.set()

    def fail_every(self, period: int) -> None:
        """With an odd period, such requests get a 503 and half of a body in turn."""
        self.fault_period = period

    def answer_all_with(self, status: int) -> None:
        """As a gateway might, whose server has gone. 0 ends that."""
        self.status = status

    def put(self, key: str, text: str) -> None:
        self.backend.put_object(BUCKET, key, text.encode())

    def upload(self, folder: str, prefix: str) -> None:
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            key = f"{prefix}/{file.relative_to(folder)}"
            self.backend.put_object(BUCKET, key, file.read_bytes())

    def download(self, prefix: str, folder: str) -> None:
        with self.lock:
            for key in [key for key in self.bucket.keys if key.startswith(f"{prefix}/")]:
                file = Path(folder, key.removeprefix(f"{prefix}/"))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.bucket.keys[key].value)

    def count(self, pattern: str) -> int:
        return sum(1 for line in self.seen if re.search(pattern, line))

    def count_distinct(self, pattern: str) -> int:
        return len({line for line in self.seen if re.search(pattern, line)})

    def unfinished_uploads(self) -> int:
        return len(self.bucket.multiparts)

    def all_secrets(self) -> list[str]:
        return self.secrets


def main(provider: str, folder: str) -> None:
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = Server(provider, Path(folder))
    print(json.dumps(f"http://127.0.0.1:{server.port}"), flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        answer: Any = getattr(server, method)(*arguments)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
