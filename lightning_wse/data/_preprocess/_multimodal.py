"""Text with images. Until a row is made, the patches of a record's image k have the id -1 - k."""

import collections
import hashlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lightning_wse._atomic import atomic_write
from lightning_wse.data._preprocess import _packing
from lightning_wse.data._preprocess._chat import Span
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import BadRecord, Unusable
from lightning_wse.data._preprocess._finetuning import NO_LOSS, Finetuning
from lightning_wse.data._preprocess._mode import TOO_LONG, TOO_SHORT, Example, Mode, Row
from lightning_wse.data._preprocess._pretraining import document
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._vision._images import read_image

FEATURES = ("text_input_ids", "loss_mask", "labels", "key_padding_mask", "token_modality_idx")
_KEYS = frozenset({"is_multimodal", "image_dir", "max_num_img", "num_patches", "image_start_idx"})
# It stands for an image while the text goes through a chat template.
_MARK = re.compile("\ue002(\\d+)\ue003")
_NO_IMAGE = "None"
_TOO_MANY = "more images than max_num_img"
_STARTS = "first image at "


class _Piece(NamedTuple):
    # Ids, loss weights, and whether each is hidden from attention.
    tokens: np.ndarray
    images: list[str]
    is_whole: bool = True


class _WithImages(Mode):
    takes_images = True

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.keys, self.use_vsl = (self.keys | _KEYS) - {"use_vsl"}, False
        self.features = {"features": list(FEATURES)}
        self._folder = Path(str(config.setup.image_dir)).expanduser()
        self._patches, self._start = self.dataset.num_patches, self.dataset.image_start_idx
        if max(self._start or 0, len(tokenizer.before)) + self._patches + 2 > self.length:
            raise ValueError(
                f"processing.max_seq_length: {self.length} leaves no room for text beside the {self._patches} "
                "patches of an image. Raise it."
            )

    def _marked(self, example: Example) -> tuple[Example, list[str]]:
        images: list[str] = []
        turns = []
        for turn in example.turns:
            regions = []
            for region in turn.regions:
                if region.is_image:
                    images.append(self._name(region.text))
                    region = region._replace(text=f"\ue002{len(images) - 1}\ue003")
                elif found := _MARK.search(region.text):
                    raise BadRecord(f"its text has {found[0]!a}, which marks images here. Remove it.")
                regions.append(region)
            turns.append(turn._replace(regions=regions))
        return example._replace(turns=turns), images

    def _name(self, image: Any) -> str:
        """Within `image_dir`. The whole image is decoded, so that a damaged one does not wait for training."""
        if isinstance(image, Mapping):
            image = image.get("bytes") or image.get("path")
        if not isinstance(image, (str, bytes)) or not image:
            raise BadRecord(f"an image must be a file's name or its bytes, and is {image!r:.60}.")
        if isinstance(image, bytes):
            return self._stored(image)
        try:
            read_image(self._folder / image, "")
        except (OSError, ValueError) as error:
            raise BadRecord(str(error).removeprefix(": ")) from None
        return image

    def _stored(self, content: bytes) -> str:
        try:
            read_image(io.BytesIO(content), "")  # type: ignore[arg-type]
        except ValueError:
            raise BadRecord(f"the {len(content):,} bytes of its image cannot be read. Replace them.") from None
        kind = str(Image.open(io.BytesIO(content)).format).lower()
        path = self._folder / f"{hashlib.sha256(content).hexdigest()[:32]}.{kind}"
        if not path.exists():
            with atomic_write(path) as file:
                file.write(content)
        return path.name

    def _encode_joined(self, texts: Sequence[str]) -> tuple[Any, np.ndarray]:
        """No token spans an image, so the text on each side of one is tokenized on its own."""
        parts: list[np.ndarray] = []
        run: list[tuple[str, int]] = []

        def end_run() -> None:
            if run:
                ids, owners = self.tokenizer.encode_joined([text for text, _ in run])
                parts.append(_packing.sequence(ids, np.array([owner for _, owner in run])[owners]))
            run.clear()

        for owner, text in enumerate(texts):
            for at, part in enumerate(_MARK.split(text)):
                if at % 2:
                    end_run()
                    parts.append(_packing.sequence([-1 - int(part)] * self._patches, owner))
                elif part:
                    run.append((part, owner))
        end_run()
        ids, owners = np.concatenate([_packing.sequence([], 0), *parts], axis=1)
        return ids, owners

    def _with_place_for_image(self, tokens: np.ndarray) -> np.ndarray:
        """`llava` writes patches over every sample, so one without an image keeps that place free, and hidden."""
        if self._start is None or (tokens[0] < 0).any():
            return tokens
        free = np.full((len(tokens), self._patches), -1, np.int32)
        free[1], free[-1] = 0, 1
        return np.concatenate([free, tokens], axis=1)

    def _piece(self, tokens: np.ndarray, images: list[str], *, is_whole: bool = True) -> _Piece:
        patches = np.flatnonzero(tokens[0, :-1] < 0)
        if len(patches) % self._patches:
            raise Unusable(TOO_LONG)
        names = [images[-1 - each] if images else _NO_IMAGE for each in tokens[0, patches[:: self._patches]]]
        if len(names) > self.dataset.max_num_img:
            raise Unusable(_TOO_MANY)
        if self._start is not None:
            text = np.delete(tokens, patches, axis=1)
            if not len(patches) or self._start >= text.shape[1]:
                raise Unusable("shorter than image_start_idx")
            if images and text[1, patches[0] : self._start].any():
                raise Unusable("text with loss would come before the image, at image_start_idx")
            tokens = np.concatenate([text[:, : self._start], tokens[:, patches], text[:, self._start :]], axis=1)
        return _Piece(tokens, names, is_whole)

    def _rows_of(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        return [[piece] for piece in pieces]

    def rows(self, items: list[Any], rng: np.random.Generator) -> Iterator[Row]:
        for group in self._rows_of(items):
            ids, weights, hidden = np.concatenate([piece.tokens for piece in group], axis=1)
            names = [name for piece in group for name in piece.images if name != _NO_IMAGE]
            text = _packing.sequence(np.where(ids < 0, self.tokenizer.pad, ids), weights)
            data = np.zeros((len(FEATURES), self.length), np.int32)
            data[:3] = _packing.decoder_row([text], self.length, self.tokenizer.pad, use_vsl=False)
            data[3, : len(ids) - 1], data[3, len(ids) - 1 :] = hidden[:-1], 1
            # The model discards what goes to the position after the last.
            places = np.full((self.dataset.max_num_img, self._patches), self.length, np.int32)
            if names:
                places[: len(names)] = np.flatnonzero(ids[:-1] < 0).reshape(len(names), -1)
                data[4, places[: len(names)]] = 1
            paths = np.array(names + [_NO_IMAGE] * (len(places) - len(names)), object)
            yield {"data": data, "img_path": paths, "img_data_loc": places}

    def count(self, row: Row, counts: collections.Counter[str]) -> None:
        data, first = row["data"], int(row["img_data_loc"][0, 0])
        counts["num_tokens"] += self.length
        counts["non_pad_tokens"] += int(np.count_nonzero(data[3] == 0))
        counts["loss_valid_tokens"] += int(np.count_nonzero(data[1]))
        counts[f"{_STARTS}{first if self._start is None else self._start}"] += 1
        counts["images"] += int(data[4].sum()) // self._patches

    def advice(self, folder: Path, counts: Mapping[str, int]) -> str:
        if not counts.get("images"):
            return "No sample has an image. `image_key` names the field that holds it."
        starts = [key.removeprefix(_STARTS) for key in counts if key.startswith(_STARTS)]
        found = f"There are {counts['images']:,} images of {self._patches} patches."
        if len(starts) == 1 and self.dataset.max_num_img == 1:
            return f"{found} A `llava` model needs `image_start_idx: {starts[0]}` for them."
        return f"{found} Only `multimodal_simple` can place them: for `llava`, set dataset.image_start_idx."


class IllustratedFinetuning(_WithImages, Finetuning):
    def encode(self, example: Example) -> list[Any]:
        example, images = self._marked(example)
        if len(images) > self.dataset.max_num_img:
            raise Unusable(_TOO_MANY)
        return [self._piece(self._fitted(example)[[0, 1, 3]], images)]

    def _tokens(self, spans: Sequence[Span], before: Sequence[int], ends: bool) -> np.ndarray:
        tokens = super()._tokens(spans, before, ends)
        # Patches are of no turn, so that truncation leaves them whole.
        tokens[1:3, tokens[0] < 0] = [[0], [-1]]
        return self._with_place_for_image(tokens)


class IllustratedDocuments(_WithImages):
    """A long document is cut between images, and short ones share a row."""

    keys = frozenset({"pack_sequences", "fold_long_doc", "min_sequence_len", "semantic_loss_weight"})

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if self._start is not None:
            self.keys -= {"pack_sequences", "fold_long_doc"}

    def encode(self, example: Example) -> list[Any]:
        example, images = self._marked(example)
        regions = document(example).regions
        ids, owners = self._encode_joined([region.text for region in regions])
        body = np.vstack([ids, np.array([(each.weight, each.is_hidden) for each in regions])[owners].T])
        body[1, ids < 0] = 0
        head, tail = (np.array([(each, 1, 0) for each in end]).reshape(-1, 3).T for end in self._ends(example))
        tokens = self._with_place_for_image(np.concatenate([head, body, tail], axis=1).astype(np.int32))
        if tokens.shape[1] < max(self.settings.min_sequence_len, 2):
            raise Unusable(TOO_SHORT)
        cuts = list(self._cut(tokens))
        is_whole = len(cuts) == 1 and example.first and example.last
        if not is_whole and not (self.dataset.fold_long_doc and self._start is None):
            raise Unusable(_TOO_MANY if len(images) > self.dataset.max_num_img else TOO_LONG)
        pieces = [self._piece(each, images, is_whole=is_whole) for each in cuts if each[1, 1:].any()]
        if not pieces:
            raise Unusable(NO_LOSS)
        example.dropped.extend([f"a piece in which {NO_LOSS}"] * (len(cuts) - len(pieces)))
        return pieces

    def _cut(self, tokens: np.ndarray) -> Iterator[np.ndarray]:
        """Neighbours share one token."""
        images, start = np.flatnonzero(tokens[0] < 0)[:: self._patches], 0
        while start < tokens.shape[1] - 1:
            end = min(start + self.length, tokens.shape[1] - 1)
            inside = images[(start <= images) & (images < end)]
            fitting = min(self.dataset.max_num_img, int((inside + self._patches <= end).sum()))
            end = int(inside[fitting]) if fitting < len(inside) else end
            yield tokens[:, start : end + 1]
            start = end

    def _rows_of(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        if not self.dataset.pack_sequences or self._start is not None:
            return super()._rows_of(pieces)
        groups: list[list[_Piece]] = []
        tokens = images = 0
        for piece in pieces:
            tokens, images = tokens - piece.tokens.shape[1], images - len(piece.images)
            if not (piece.is_whole and tokens >= 0 and images >= 0):
                groups.append([])
                tokens = self.length + 1 - piece.tokens.shape[1] if piece.is_whole else 0
                images = self.dataset.max_num_img - len(piece.images)
            groups[-1].append(piece)
        return groups
