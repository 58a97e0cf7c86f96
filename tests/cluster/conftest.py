import os
import secrets
import socket
import subprocess
import sys
import time

import pytest
from pyarrow import fs

from labelfleet.orchestrator import storage


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="package")
def s3():
    """moto's S3 server, and an environment that points at it."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        # With any of these missing, the AWS SDK asks the EC2 metadata address.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port))
            assert server.poll() is None, "moto's server did not start; install the dev extra"
            yield fs.S3FileSystem(
                endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True
            )
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def bucket(s3):
    name = f"bucket-{secrets.token_hex(4)}"
    s3.create_dir(name)
    return f"s3://{name}"


def upload(folder, uri):
    for name in storage.list_files(folder, recursive=True):
        system, path = storage.locate(f"{uri}/{name}")
        with system.open_output_stream(path) as file:
            file.write((folder / name).read_bytes())
