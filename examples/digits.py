"""The examples' data: MNIST's files from a folder, or generated digits of the same shape."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

# Each digit as 5 rows of 3 dots.
GLYPHS = [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717]


def read_idx(folder, name, dimensions):
    """The bytes of the file whose name starts so, gzipped or not."""
    paths = sorted(each for each in Path(folder).expanduser().glob(f"{name}*") if each.is_file())
    if not paths:
        raise ValueError(f"{folder} has no {name}-idx{dimensions}-ubyte. Name the folder of MNIST's four files.")
    path, data, start = paths[0], paths[0].read_bytes(), 4 + 4 * dimensions
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked: {error}. Download it again.") from None
    if len(data) <= start or data[:4] != bytes([0, 0, 8, dimensions]):
        raise ValueError(f"{path} is not an IDX file of bytes with {dimensions} dimensions. Download it again.")
    shape = struct.unpack(f">{dimensions}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise ValueError(f"{path} has {len(data) - start} values, and its header says {shape}. Download it again.")
    return torch.frombuffer(bytearray(data[start:]), dtype=torch.uint8).view(shape)


def read_mnist(folder, part):
    images, labels = read_idx(folder, f"{part}-images", 3), read_idx(folder, f"{part}-labels", 1)
    if images.shape != (len(labels), 28, 28):
        raise ValueError(f"{folder}: {part} has {len(labels)} labels, and images of {list(images.shape)}, not 28 x 28.")
    for row in (labels > 9).nonzero():
        raise ValueError(f"{folder}: row {row.item()} of {part}-labels is {labels[row].item()}, which is no digit.")
    return TensorDataset(images[:, None] / 255, labels.long())


def generate(count, seed):
    """Blocky digits, shifted a little and with noise."""
    generator = torch.Generator().manual_seed(seed)
    dots = (torch.tensor(GLYPHS)[:, None] >> torch.arange(14, -1, -1) & 1).view(10, 1, 5, 3)
    glyphs = F.pad(F.interpolate(dots.float(), scale_factor=4), (8, 8, 4, 4))
    labels = torch.randint(10, (count,), generator=generator)
    shifts = torch.randint(-3, 4, (count, 2), generator=generator).tolist()
    images = torch.stack([glyphs[label].roll(shift, (1, 2)) for label, shift in zip(labels, shifts, strict=True)])
    return TensorDataset(0.7 * images + 0.3 * torch.rand(images.shape, generator=generator), labels)


def loaders(folder, batch_size):
    """For training and for validation."""
    if folder is None:
        train, held_out = generate(2048, seed=0), generate(256, seed=1)
    else:
        train, held_out = read_mnist(folder, "train"), read_mnist(folder, "t10k")
    return DataLoader(train, batch_size, shuffle=True), DataLoader(held_out, batch_size)
