import http.client
import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import numpy as np
import psutil
import pytest
import torch
import uvicorn
from fastapi.testclient import TestClient
from PIL import Image

from labelfleet import UserError
from labelfleet.orchestrator.workflows.options import PredictOptions
from labelfleet.orchestrator.workflows.serving.batching import Batcher
from labelfleet.orchestrator.workflows.serving.options import TOKEN_VARIABLE, Limits, ServeOptions
from labelfleet.orchestrator.workflows.serving.server import build_app, serve
from tests.deploying.helpers import example


def app_of(run, token=None, **limits):
    cores = torch.get_num_threads()
    return build_app(run, run.fitted.rule, None, Limits(**limits), token, cores, 0)


def uploads(*contents):
    return [("image", (f"{number}.png", one)) for number, one in enumerate(contents)]


def assert_same(answer, expected):
    assert [one["labels"] for one in answer["predictions"]] == expected.labels
    for one, scores in zip(answer["predictions"], expected.scores, strict=True):
        np.testing.assert_allclose(one["scores"], scores, atol=1e-4)


def test_images_get_the_answers_of_predict_and_bad_ones_are_named(image_run, files):
    client = TestClient(app_of(image_run, max_megabytes=0.2, max_megapixels=0.5, max_images=12))
    contents = [path.read_bytes() for path in files]
    Image.new("L", (1000, 1000)).save(large := io.BytesIO(), "PNG")
    for request, status, words in [
        ({"files": uploads(contents[0], b"text")}, 422, "Image 2, 1.png: not a JPEG"),
        ({"files": uploads(large.getvalue())}, 413, "1000 x 1000"),
        ({"files": uploads(bytes(300_000))}, 413, "Too Large"),
        ({"files": uploads(*contents, contents[0])}, 413, "12 images"),
        ({"data": {"image": str(files[0])}}, 422, "multipart files"),
        ({"json": {"rows": [{"image": str(files[0])}]}}, 422, "multipart files"),
        ({"content": b"?", "headers": {"content-type": "multipart/form-data"}}, 422, "boundary"),
    ]:
        response = client.post("/predict", **request)
        assert (response.status_code, words in response.text) == (status, True), response.text
    answer = client.post("/predict", files=uploads(*contents)).json()
    assert_same(answer, image_run.predict(files, engine="local"))
    assert client.get("/labels").json() == list(image_run.labels)


def test_rows_get_the_answers_of_predict_and_bad_ones_are_named(table_run, rows):
    client = TestClient(app_of(table_run, max_rows=9))
    for body, status, words in [
        ({"rows": [rows[0], rows[1] | {"x3": "many"}]}, 422, "row 2"),
        ({"rows": [rows[0], "rows.csv"]}, 422, "Row 2"),
        ({"rows": [{"x0": 1}]}, 422, "x1"),
        ({"rows": "rows.csv"}, 422, "Send JSON"),
        ([], 422, "Send JSON"),
        ({"rows": rows * 2}, 413, "9 rows"),
    ]:
        response = client.post("/predict", json=body)
        assert (response.status_code, words in response.text) == (status, True), response.text
    answer = client.post("/predict", json={"rows": rows}).json()
    assert_same(answer, table_run.predict(rows, engine="local"))


def test_other_addresses_need_a_token_and_a_token_is_checked(table_run, rows, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        serve("no run is read", ServeOptions(host="0.0.0.0"), PredictOptions(), Limits())
    client = TestClient(app_of(table_run, "secret"))
    for header, status in [("", 401), ("Bearer secre", 401), ("Bearer secret", 200)]:
        headers = {"Authorization": header}
        assert client.post("/predict", json={"rows": rows}, headers=headers).status_code == status
        assert client.get("/labels", headers=headers).status_code == status
    assert client.get("/health").status_code == 200


def test_waiting_requests_share_a_batch_and_a_failure_stays_with_its_request():
    busy, release, batches = threading.Event(), threading.Event(), []

    def compute(numbers):
        batches.append(numbers)
        busy.set()
        release.wait()
        return [1 / number for number in numbers]

    batcher = Batcher(compute, workers=1, most_rows=3)
    futures = [batcher.submit(1, 1)]
    busy.wait()
    futures += [batcher.submit(number, 1) for number in (2, 4, 5, 0, 8)]
    release.set()
    assert isinstance(futures.pop(4).exception(), ZeroDivisionError)
    assert [future.result() for future in futures] == [1, 0.5, 0.25, 0.2, 0.125]
    assert batches[:3] == [[1], [2, 4, 5], [0, 8]]


def test_the_manuals_curl_call(image_run, files, tmp_path):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    Image.open(files[0]).save(tmp_path / "photo.jpg")
    server = uvicorn.Server(uvicorn.Config(app_of(image_run), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        command = example("curl").replace("8000", str(listener.getsockname()[1])).split()
        pool.submit(server.run, [listener])
        done = subprocess.run([*command, "--noproxy", "*"], cwd=tmp_path, capture_output=True)
        server.should_exit = True
    assert_same(json.loads(done.stdout), image_run.predict(tmp_path / "photo.jpg"))


@contextmanager
def serving(run, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "labelfleet", "serve", run.folder, "--port", str(port), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Serving on http://127.0.0.1" in line for line in process.stderr)
            with httpx2.Client(
                base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
            ) as client:
                yield process, client
        finally:
            process.terminate()
            print(process.stderr.read())


def held_request(client, body):
    """A request that the server has begun, and whose body is still to be sent."""
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    headers = {"Content-Length": str(len(body)), "Expect": "100-continue"}
    connection.request("POST", "/predict", headers=headers)
    assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
    return connection


def test_a_full_queue_gives_429_and_sigterm_finishes_the_request_in_flight(table_run, rows):
    body = json.dumps({"rows": rows}).encode()
    with serving(table_run, "--max-queue", "1", "--threshold", "0.2") as (process, client):
        held = held_request(client, body)
        assert client.post("/predict", content=body).status_code == 429
        process.send_signal(signal.SIGTERM)
        with pytest.raises(httpx2.TransportError):
            while True:
                client.get("/health")
        held.send(body)
        assert_same(json.load(held.getresponse()), table_run.predict(rows, threshold=0.2))
        held.close()
        assert process.wait() == 0


def test_replicas_under_ray_serve_give_the_same_answers(train, table_file, rows, monkeypatch):
    # Chains need no torch, which each replica would import.
    run = train(table_file, {"method": "ecc", "chains.count": 2})
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    with serving(run, "--replicas", "2", "--gpus-per-replica", "0") as (process, client):
        assert client.post("/predict", json={"rows": rows}).status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        for _ in range(4):
            assert_same(client.post("/predict", json={"rows": rows}).json(), run.predict(rows))
        assert client.post("/predict", json={"rows": [1]}).status_code == 422
        children = psutil.Process(process.pid).children(recursive=True)
        own = {child.pid for child in children}
        sockets = [one for one in psutil.net_connections() if one.pid in own]
        listening = {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        process.terminate()
        assert process.wait() == 0
