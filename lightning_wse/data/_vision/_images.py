"""Reads an image file."""

import os

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Not all that pillow knows, since it hands PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"})


def read_image(path: str | os.PathLike, where: str, mode: str | None = "RGB") -> Image.Image:
    """Decoded, and upright as a viewer shows it. ``where`` says what named the file, such as a row.

    With ``mode=None`` the values stay as they are stored, which a mask of class numbers needs.
    """
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        return image if mode in (None, image.mode) else _converted(image, mode)
    except FileNotFoundError:
        raise FileNotFoundError(f"{where}: there is no image {path}. Restore it, or correct the path.") from None
    except UnidentifiedImageError:
        cause = f"it is not one of {', '.join(_FORMATS)}"
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise ValueError(f"{where}: the image {path} cannot be read: {cause}. Replace it, or leave it out.")


def _converted(image: Image.Image, mode: str | None) -> Image.Image:
    if mode not in ("I", "F"):  # Pillow would clip wider values at 255.
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("it has 32 bits a pixel, and so no known white")
    # Transparency plays no part, and pillow would warn of a palette's.
    image.info.pop("transparency", None)
    return image.convert(mode)
