"""The diagnosis server: the page and the HTTP API."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect

from kcotton.image.overlay import encode_jpeg_data_url
from kcotton.inference.plant import combine_predictions
from kcotton.storage.run_directory import WORDING, RunDirectory
from kcotton.utils import backend
from kcotton.web.hosting import Address, create_app, host_app
from kcotton.web.page import MAX_UPLOAD_MB, STATIC, render_page
from kcotton.web.service import MAX_PHOTOS, NO_HEATMAP, InferenceResult, InferenceService
from kcotton.web.wording import read_wording

_FORM_OVERHEAD_BYTES, _MAX_FORM_FIELDS = 100_000, 8
MAX_REQUEST_BYTES = MAX_PHOTOS * MAX_UPLOAD_MB * 10**6 + _FORM_OVERHEAD_BYTES


def serve(model: Path, wording: Path | None, address: Address) -> None:
    """Serve `model` on `address` until interrupted."""
    # Every backend's model loads on TensorFlow, which the heatmaps need.
    backend.select_backend("tensorflow")
    host_app(lambda: build_app(model, wording), address, MAX_REQUEST_BYTES)


def build_app(model: Path, wording: Path | None) -> FastAPI:
    service = InferenceService(model)
    html = _render_run_page(service, RunDirectory(model), wording)
    app = create_app()
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.get("/")
    def get_page() -> HTMLResponse:
        return HTMLResponse(html)

    @app.post("/api/predict")
    async def post_predict(request: Request) -> dict[str, Any]:
        # FastAPI's own parsing would keep up to 1,000 parts of 1 MB in memory. One file over
        # the limit is parsed, so that the service gives its more specific message.
        try:
            async with request.form(max_files=MAX_PHOTOS + 1, max_fields=_MAX_FORM_FIELDS) as form:
                return await run_in_threadpool(_predict_form, service, form)
        except ClientDisconnect:
            raise HTTPException(400, "The upload was interrupted.") from None

    return app


def _predict_form(service: InferenceService, form: FormData) -> dict[str, Any]:
    photos = [part for part in form.getlist("photos") if isinstance(part, UploadFile)]
    if any((photo.size or 0) > MAX_UPLOAD_MB * 10**6 for photo in photos):
        raise HTTPException(413, f"A photo may be up to {MAX_UPLOAD_MB} MB.")
    method = str(form.get("method") or NO_HEATMAP)
    with_pictures = str(form.get("pictures")).lower() in ("true", "1", "yes", "on")
    results = service.predict_photos(
        [(photo.filename or "", photo.file) for photo in photos], method
    )
    combined_prediction = combine_predictions(
        (result.prediction for result in results), service.predictor.healthy
    )
    with_severity = service.predictor.measures_severity
    return {
        "photos": [_serialize_result(result, with_pictures, with_severity) for result in results],
        "combined": combined_prediction.as_dict(with_severity),
    }


def _render_run_page(service: InferenceService, run: RunDirectory, table: Path | None) -> str:
    """Render the page, with the wording in `table` or else that of the run's last export."""
    audit = run.read_audit() if run.is_stage_finished("audit") else None
    if not table and (run / WORDING).is_file():
        table = run / WORDING
    predictor = service.predictor
    wording = read_wording(
        predictor.classes, table, audit.sources if audit else [], predictor.schema
    )
    return render_page(wording, predictor, bool(audit and audit.synthetic), service.methods)


def _serialize_result(
    result: InferenceResult, with_pictures: bool, with_severity: bool
) -> dict[str, Any]:
    response = result.prediction.as_dict(with_severity)
    heatmaps = [
        {"label": label, "picture": encode_jpeg_data_url(image)}
        for label, image in result.heatmaps.items()
    ]
    response["heatmap"] = heatmaps[0]["picture"] if heatmaps else None
    response["heatmaps"] = heatmaps
    if with_pictures and result.picture:
        response["picture"] = encode_jpeg_data_url(result.picture)
        response["lesions"] = encode_jpeg_data_url(result.lesions) if result.lesions else None
        response["similar"] = [
            {"label": label, "picture": encode_jpeg_data_url(jpeg)}
            for jpeg, label in result.similar
        ]
    return response
