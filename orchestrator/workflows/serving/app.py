"""The HTTP application. It takes uploads and rows, and never a path or a URL."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

from labelfleet.orchestrator.workflows.serving.service import Answer, Service

UPLOAD_SECONDS = 60  # or clients that stall would hold the queue's places for ever
IMAGES_FORM = "This run reads images. Upload them as multipart files named `image`."


def create_app(service: Service, token: str | None) -> FastAPI:
    # FastAPI's pages of documentation would load scripts from other sites.
    app, limits = FastAPI(title="labelfleet", openapi_url=None), service.limits
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=int(limits.max_megabytes * 1e6))

    def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.encode("latin-1"), (token or "").encode())
        if token and not (scheme.lower() == "bearer" and matches):
            advice = "Send the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse({"status": "ready"})

    @app.get("/labels")
    async def labels(request: Request) -> JSONResponse:
        authorize(request)
        return JSONResponse(service.run.labels)

    @app.post("/predict")
    async def predict(request: Request) -> JSONResponse:
        authorize(request)
        if service.in_flight >= limits.max_queue:
            raise HTTPException(429, "The queue is full; try again.", {"Retry-After": "1"})
        service.in_flight += 1
        try:
            return JSONResponse({"predictions": await _answer(service, request)})
        finally:
            service.in_flight -= 1
            await request.close()

    return app


async def _answer(service: Service, request: Request) -> Answer:
    most = service.limits.max_images
    with _upload_errors(most):
        async with asyncio.timeout(UPLOAD_SECONDS):
            reading = request.form(max_files=most) if service.run.backbones else request.body()
            content = await reading
    if not isinstance(content, FormData):
        return await service.answer([], content)
    given = content.getlist("image")
    files = [(one.filename or "", one.file) for one in given if isinstance(one, UploadFile)]
    if not files or len(files) < len(given):
        raise HTTPException(422, IMAGES_FORM)
    rows = content.get("rows", "")
    return await service.answer(files, rows if isinstance(rows, str) else await rows.read())


@contextmanager
def _upload_errors(most_images: int) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The upload did not end in {UPLOAD_SECONDS} seconds.") from None
    except AnyHTTPException as error:
        if error.detail.startswith("Too many files"):
            raise HTTPException(413, f"A request may have {most_images} images.") from None
        if error.status_code == 400:
            raise HTTPException(422, f"{error.detail} {IMAGES_FORM}") from None
        raise
