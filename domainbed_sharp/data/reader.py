"""The one reader of a user's own pictures: a file reads as a viewer shows it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps
from torchvision.datasets.folder import IMG_EXTENSIONS

from domainbed_sharp.errors import UserError

EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif", ".jpe", ".pjpeg", ".avif", ".jp2", ".pbm", ".pnm", ".tga")
MAX_PIXELS = 178_956_970  # Pillow's own limit, which importing wilds lifts
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_picture(path: str | Path) -> Image.Image:
    try:
        with opened(path) as image:
            return as_shown(image)
    except UNREADABLE as error:
        raise unreadable(path, error) from None


def read_as_first_released(path: str | Path) -> Image.Image:
    """Read a picture as torchvision does, which never turns it upright."""
    try:
        with opened(path) as image:
            return image.convert("RGB")
    except UNREADABLE as error:
        raise unreadable(path, error) from None


def opened(path: str | Path) -> Image.Image:
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # as DomainBed sets it; a viewer shows such a file too
    image = Image.open(path)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def unreadable(path: str | Path, error: Exception) -> UserError:
    if isinstance(error, Image.DecompressionBombError):
        return UserError(f"The image {path} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    return UserError(f"Cannot read the image {path} ({error}). Replace or remove it.")


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def white_of(image: Image.Image, highest: float) -> float:
    """The value of white in a deep picture.

    Only the 16-bit modes state it, so for the others it follows from the values.
    """
    whites = [65535] if ";16" in image.mode else [1, 255, 65535] if image.mode == "F" else [255, 65535]
    return next((white for white in whites if highest <= white * 1.05), highest)


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if is_deep(image):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        image = Image.fromarray((values * (255 / white_of(image, values.max()))).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
