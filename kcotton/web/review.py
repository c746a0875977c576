"""The server behind the labelling page."""

import io
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, StringConstraints

from kcotton.active_learning.label_store import ConflictError
from kcotton.active_learning.review_records import Card, ClassCheck, GalleryPage, Queue, ReviewState
from kcotton.active_learning.session import ReviewSession
from kcotton.image.decoding import downscale_image, read_photo
from kcotton.web.hosting import create_app
from kcotton.web.page import STATIC

MAX_REQUEST_BYTES = 100_000
# Enough to zoom in on a small lesion, and still quick to send to a phone.
_MAX_IMAGE_SIDE = 2000
_MAX_THUMBNAIL_SIDE = 256
_MAX_PAGE_SIZE = 200

Identifier = Annotated[str, StringConstraints(min_length=1, max_length=64)]


class ActionRequest(BaseModel):
    device: Identifier
    """Identifies a browser, which has its own photos and its own undo history."""
    queue: Queue | None = None


class DecisionRequest(ActionRequest):
    request_id: Identifier
    """Makes a retry idempotent."""
    id: str
    version: str
    """The `version` of the card that the user saw."""
    label: str | None
    """One class, or labels joined by semicolons. With no grade either, None skips the photo."""
    grade: str | None = None


class UndoRequest(ActionRequest):
    decision_id: Identifier


class RenameRequest(ActionRequest):
    request_id: Identifier
    old_name: str
    new_name: str
    merge: bool = False


def build_review_app(session: ReviewSession) -> FastAPI:
    app = create_app()
    app.mount("/static", StaticFiles(directory=STATIC))
    _add_error_handlers(app, session)

    @app.get("/")
    def get_page() -> FileResponse:
        return FileResponse(STATIC / "review.html")

    @app.get("/api/state")
    def get_state(device: Identifier, queue: Queue | None = None) -> ReviewState:
        return session.get_state(queue, device)

    @app.post("/api/decide")
    def post_decision(body: DecisionRequest) -> ReviewState:
        session.record_decision(
            body.id, body.label, body.grade, body.device, body.request_id, body.version
        )
        return session.get_state(body.queue, body.device)

    @app.post("/api/undo")
    def post_undo(body: UndoRequest) -> ReviewState:
        queue = session.undo(body.device, body.decision_id)
        return session.get_state(queue or body.queue, body.device)

    @app.get("/api/gallery")
    def get_gallery(
        status: Literal["labeled", "skipped"] = "labeled",
        class_name: str = "",
        grade: str = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = 48,
    ) -> GalleryPage:
        return session.get_gallery(status == "skipped", class_name, grade, offset, limit)

    @app.get("/api/card/{card_id}")
    def get_card(card_id: str) -> Card:
        return session.get_card(card_id)

    @app.get("/api/classes/check")
    def check_class(name: str) -> ClassCheck:
        return session.check_class(name)

    @app.post("/api/classes/rename")
    def post_rename(body: RenameRequest) -> ReviewState:
        session.rename_class(body.old_name, body.new_name, body.merge, body.device, body.request_id)
        return session.get_state(body.queue, body.device)

    @app.get("/api/photo/{card_id}")
    def get_photo(card_id: str, thumbnail: bool = False) -> Response:
        max_side = _MAX_THUMBNAIL_SIDE if thumbnail else _MAX_IMAGE_SIDE
        image = read_photo(session.find_file(card_id), max_side // 2)
        downscale_image(image, max_side).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        # The URL is content-addressed, so the browser may cache a prefetched response.
        headers = {"Cache-Control": "private, max-age=3600"}
        return Response(jpeg.getvalue(), media_type="image/jpeg", headers=headers)

    return app


def _add_error_handlers(app: FastAPI, session: ReviewSession) -> None:
    """Give each error response a `detail` string, which the page displays."""

    @app.exception_handler(ConflictError)
    def handle_conflict(_request: Request, error: ConflictError) -> JSONResponse:
        card = session.get_card(error.photo_id).model_dump() if error.photo_id else None
        return JSONResponse({"detail": str(error), "card": card}, 409)

    @app.exception_handler(OSError)
    def handle_os_error(_request: Request, error: OSError) -> JSONResponse:
        return JSONResponse({"detail": f"A file operation failed: {error}"}, 500)

    @app.exception_handler(RequestValidationError)
    def handle_invalid_request(_request: Request, error: RequestValidationError) -> JSONResponse:
        first_error = error.errors()[0]
        detail = f"Invalid `{first_error['loc'][-1]}`: {first_error['msg']}. Reload the page."
        return JSONResponse({"detail": detail}, 422)
