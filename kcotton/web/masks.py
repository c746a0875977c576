"""The server behind the outlining page. Label maps travel run-length encoded, in row order."""

import io
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from kcotton.active_learning.mask_session import (
    MAX_MASK_SIDE,
    MaskProgress,
    MaskSession,
    MaskTask,
    format_photo_name,
)
from kcotton.active_learning.mask_store import MaskConflictError
from kcotton.annotations.label_maps import BACKGROUND, LESION
from kcotton.utils.errors import KcottonError
from kcotton.web.hosting import create_app
from kcotton.web.page import STATIC

MAX_REQUEST_BYTES = 2_000_000


class EncodedMask(BaseModel):
    width: int = Field(ge=1, le=MAX_MASK_SIDE)
    height: int = Field(ge=1, le=MAX_MASK_SIDE)
    values: list[Annotated[int, Field(ge=BACKGROUND, le=LESION)]]
    lengths: list[Annotated[int, Field(ge=1, le=MAX_MASK_SIDE**2)]]

    @classmethod
    def from_label_map(cls, label_map: np.ndarray) -> Self:
        labels = label_map.ravel().astype("int8")
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        return cls(
            width=label_map.shape[1],
            height=label_map.shape[0],
            values=labels[starts].tolist(),
            lengths=np.diff(starts, append=labels.size).tolist(),
        )

    def to_label_map(self) -> np.ndarray:
        if len(self.values) != len(self.lengths) or sum(self.lengths) != self.width * self.height:
            raise KcottonError("`lengths` must match `values`, and sum to `width` * `height`.")
        labels = np.repeat(np.array(self.values, "uint8"), self.lengths)
        return labels.reshape(self.height, self.width)


class SaveRequest(BaseModel):
    mask: EncodedMask
    revision: str
    """The revision of the task that was edited."""


class TaskResponse(BaseModel):
    id: str
    name: str
    label: str
    origin: str
    revision: str
    mask: EncodedMask


class PageState(BaseModel):
    task: TaskResponse | None
    progress: MaskProgress
    commands: list[str]


def build_masks_app(session: MaskSession, commands: Sequence[str] = ()) -> FastAPI:
    """Build the app. `commands` are the shell commands that the page shows as the next step."""
    app = create_app()
    app.mount("/static", StaticFiles(directory=STATIC))

    @app.exception_handler(MaskConflictError)
    def handle_conflict(_request: Request, error: MaskConflictError) -> JSONResponse:
        return JSONResponse({"detail": str(error), "revision": error.revision}, 409)

    @app.get("/")
    def get_page() -> FileResponse:
        return FileResponse(STATIC / "mask.html")

    @app.get("/api/state")
    def get_state(photo: str | None = None) -> PageState:
        task = session.open_task(photo) if photo else session.open_next_task()
        return PageState(
            task=_encode_task(task) if task else None,
            progress=session.get_progress(),
            commands=list(commands),
        )

    @app.post("/api/masks/{digest}", status_code=204)
    def post_mask(digest: str, request: SaveRequest) -> None:
        session.save_mask(digest, request.mask.to_label_map(), request.revision)

    @app.post("/api/skipped/{digest}", status_code=204)
    def post_skip(digest: str) -> None:
        session.skip_photo(digest)

    @app.get("/api/photo/{digest}")
    def get_photo(digest: str) -> Response:
        # The pixels are upright and in sRGB, so the copy must carry no metadata.
        image = session.get_image(digest).copy()
        image.info.clear()
        image.save(jpeg := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        headers = {"Cache-Control": "private, max-age=3600"}
        return Response(jpeg.getvalue(), media_type="image/jpeg", headers=headers)

    return app


def _encode_task(task: MaskTask) -> TaskResponse:
    return TaskResponse(
        id=task.photo.digest,
        name=format_photo_name(task.photo),
        label=task.photo.label,
        origin=task.origin,
        revision=task.revision,
        mask=EncodedMask.from_label_map(task.label_map),
    )
