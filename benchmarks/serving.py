"""One image in a warm process, and requests over HTTP, beside plain timm and FastAPI.

python -m benchmarks.serving RUN PHOTOS [--requests 10000]

RUN is an image run, and PHOTOS a folder of JPEG files. The plain side decodes with Pillow, and
calls the run's first backbone in float32, on a picture of the size that the run uses. The clients
share the machine with the server. With --requests, it only follows the server's memory.
"""

import argparse
import asyncio
import io
import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import psutil

SECONDS = 5


def plain_model(folder: str) -> Callable[[bytes], list[int]]:
    import timm
    import torch
    from PIL import Image
    from torchvision.transforms import functional

    import labelfleet

    run = labelfleet.load(folder)
    name, steps = (run.backbones[0][key] for key in ("name", "preprocessing"))
    model = timm.create_model(name, pretrained=True, num_classes=len(run.labels)).eval()

    def predict(content: bytes) -> list[int]:
        picture = Image.open(io.BytesIO(content)).convert("RGB")
        picture.thumbnail((steps["size"], steps["size"]))
        inputs = functional.normalize(functional.to_tensor(picture), steps["mean"], steps["std"])
        with torch.inference_mode():
            return model(inputs[None])[0].sigmoid().topk(5).indices.tolist()

    return predict


def plain_server(folder: str, port: int) -> None:
    import fastapi
    import uvicorn

    app, model = fastapi.FastAPI(), plain_model(folder)

    @app.post("/predict")
    def predict(image: fastapi.UploadFile) -> dict:
        return {"labels": model(image.file.read())}

    uvicorn.run(app, port=port, log_level="warning")


@contextmanager
def started(*command: str) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", *command, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


async def load(port: int, photos: list[bytes], clients: int, more: Callable) -> list[float]:
    """The seconds of each request. Clients go on while `more(answered, seconds)`."""
    times, turns, begin = list[float](), itertools.cycle(photos), time.perf_counter()

    async def client(session: aiohttp.ClientSession) -> None:
        while more(len(times), (start := time.perf_counter()) - begin):
            form = aiohttp.FormData()
            form.add_field("image", next(turns), filename="photo.jpg")
            async with session.post(f"http://127.0.0.1:{port}/predict", data=form) as response:
                await response.json()
            times.append(time.perf_counter() - start)

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return times


def in_process(folder: str, photos: list[bytes]) -> None:
    import labelfleet

    medians = []
    for predict in (plain_model(folder), labelfleet.load(folder).predict):
        times = []
        for content in photos[:40]:
            start = time.perf_counter()
            predict(content)
            times.append(time.perf_counter() - start)
        medians.append(1000 * np.median(times[10:]))
    plain, own = medians
    print(f"One image: plain {plain:.1f} ms, labelfleet {own:.1f} ms, {plain / own:.2f}x")


def over_http(folder: str, photos: list[bytes]) -> None:
    commands = {
        "plain": ("benchmarks.serving", folder, "."),
        "labelfleet": ("labelfleet", "serve", folder),
    }
    plain: dict[int, float] = {}
    for name, command in commands.items():
        with started(*command) as (port, _):
            for clients in (1, 16):
                asyncio.run(load(port, photos, clients, lambda _, seconds: seconds < 1.5))
                start = time.perf_counter()
                times = asyncio.run(load(port, photos, clients, lambda _, s: s < SECONDS))
                rate = len(times) / (time.perf_counter() - start)
                median, slowest = 1000 * np.percentile(times, [50, 99])
                print(
                    f"{name}, {clients} clients: {rate:.1f} requests/s "
                    f"({rate / plain.setdefault(clients, rate):.2f}x), "
                    f"50th percentile {median:.0f} ms, 99th {slowest:.0f} ms",
                    flush=True,
                )


def memory(folder: str, photos: list[bytes], requests: int) -> None:
    with started("labelfleet", "serve", folder) as (port, server):
        for tenth in range(1, 11):
            asyncio.run(load(port, photos, 16, lambda answered, _: answered < requests // 10))
            print(f"{tenth * requests // 10} requests: {server.memory_info().rss / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--requests", type=int)
    parser.add_argument("--port", type=int, help="Be the plain server.")
    given = parser.parse_args()
    if given.port:
        return plain_server(given.run, given.port)
    photos = [path.read_bytes() for path in sorted(given.photos.glob("*.jp*g"))[:500]]
    if given.requests:
        return memory(given.run, photos, given.requests)
    in_process(given.run, photos)
    over_http(given.run, photos)


if __name__ == "__main__":
    main()
