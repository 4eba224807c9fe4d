"""Pages that hold their own pictures, and so need no network and no other file."""

import base64
import io
from importlib.resources import files as package_files
from pathlib import Path

import jinja2

from domainbed_sharp.data.reader import read_picture
from domainbed_sharp.errors import UserError


def thumbnail(path: Path, side: int) -> str:
    """The picture as a data URL, which is empty if only the run's own reader can read it."""
    try:
        picture, content = read_picture(path), io.BytesIO()
    except UserError:
        return "data:,"
    picture.thumbnail((side, side))
    picture.save(content, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def rendered(name: str, /, **values: object) -> bytes:
    """The page from the template of that name."""
    template = package_files(__package__).joinpath(name).read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(template)
    return page.render(values).encode(errors="backslashreplace")
