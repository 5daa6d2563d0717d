"""The web page's files. They hold no data, so they need no token."""

from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

# Browsers refuse a module of another type, and the system's MIME table can be wrong.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {file.name: file for file in (Path(__file__).parents[1] / "static").iterdir()}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, no text can become markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new
}


@router.get("/page/{name}")
async def get_static_file(name: str) -> FileResponse:
    file = _FILES.get(name)
    if file is None or file.suffix not in _MEDIA_TYPES:
        raise HTTPException(404)
    return FileResponse(file, headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])


@router.get("/")
async def get_index_page() -> FileResponse:
    return await get_static_file("index.html")


@router.get("/docs")
async def get_reference_page() -> FileResponse:
    return await get_static_file("reference.html")
