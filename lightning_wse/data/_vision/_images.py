"""Reads an image file."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

# Not all that pillow knows, since it hands PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
STACK_SUFFIXES = frozenset({".tif", ".tiff"})
SUFFIXES = STACK_SUFFIXES | {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".ppm", ".pgm"}
# By the number of channels.
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_MOST_IN_A_STACK = 2**30


def read_image(path: str | os.PathLike, where: str, mode: str | None = "RGB") -> Image.Image:
    """Decoded, and upright as a viewer shows it. ``where`` says what named the file, such as a row.

    With ``mode=None`` the values stay as they are stored, which a mask of class numbers needs.
    """
    with _opened(path, where) as file:
        if (count := len(_pages(file))) > 1:
            raise ValueError(f"it is a stack of {count} pages, where one picture is expected")
        return _decoded(file, 0, mode)


def read_stack(path: str | os.PathLike, where: str, mode: str | None = "RGB") -> list[Image.Image]:
    """The same for each page of a TIFF file."""
    with _opened(path, where) as file:
        pages = _pages(file)
        if (pixels := len(pages) * file.width * file.height) > _MOST_IN_A_STACK:
            raise ValueError(f"it has {pixels:,} pixels, and the limit is {_MOST_IN_A_STACK:,}")
        stack = [_decoded(file, page, mode) for page in pages]
        if len({(each.size, each.mode) for each in stack}) > 1:
            raise ValueError("its pages differ in size or in depth")
        return stack


@contextlib.contextmanager
def _opened(path: str | os.PathLike, where: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            yield file
        return
    except FileNotFoundError:
        raise FileNotFoundError(f"{where}: there is no image {path}. Restore it, or correct the path.") from None
    except UnidentifiedImageError:
        cause = f"it is not one of {', '.join(_FORMATS)}"
    except (OSError, ValueError, TypeError, KeyError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise ValueError(f"{where}: the image {path} cannot be read: {cause}. Replace it, or leave it out.")


def _pages(file: Image.Image) -> list[int]:
    """Smaller pages are previews. The further frames of other formats are animation, or a camera's extras."""
    if file.format != "TIFF":
        return [0]
    sizes = [page.size for page in ImageSequence.Iterator(file)]
    file.seek(0)
    return [page for page, size in enumerate(sizes) if size[0] >= file.width or size[1] >= file.height]


def _decoded(file: Image.Image, page: int, mode: str | None) -> Image.Image:
    file.seek(page)
    image = ImageOps.exif_transpose(file)
    if file.format == "PPM" and image.mode == "I":  # Pillow widens their 16 bits.
        image = image.convert("I;16")
    if mode in (None, image.mode):
        return image
    # Pillow would clip wider values at 255.
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("it has 32 bits a pixel, and so no known white")
    # Transparency plays no part, and pillow would warn of a palette's.
    image.info.pop("transparency", None)
    return image.convert(mode)
