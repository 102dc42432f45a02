"""Batches straight from raw text, which is preprocessed once for each content."""

import fcntl
import os
from pathlib import Path
from typing import Any

from lightning_wse.data._dataset import Mixture
from lightning_wse.data._files import is_whole
from lightning_wse.data._preprocess._config import Config, put
from lightning_wse.data._preprocess._errors import needing_extra
from lightning_wse.data._processor import GptHDF5MapDataProcessor
from lightning_wse.data._settings import Folders, check_same


class RawDatasetProcessor(GptHDF5MapDataProcessor):
    """Does what `lightning-wse preprocess` does, into a cache. It also takes the map processor's other arguments.

    Args:
        source: A file or a folder of raw data, or several.
        tokenizer: A Hugging Face name or folder.
        read_hook: What a record is: text, chat, prompt_completion_text, prompt_completion_chat, or module:function.
        max_sequence_length: Tokens in a sample. By default 2048.
        use_vsl: Whether whole documents share a sample, and are kept apart in attention.
        preprocessing: The sections of a preprocessing file, for its other settings. The arguments above go over it.
        cache_dir: By default `lightning_wse/data` in the user's cache folder.
    """

    _opens_quickly = False

    def __init__(
        self,
        *,
        source: Folders | None = None,
        tokenizer: str | os.PathLike | None = None,
        read_hook: str | None = None,
        max_sequence_length: int | None = None,
        use_vsl: bool | None = None,
        preprocessing: dict[str, Any] | None = None,
        cache_dir: str | os.PathLike | None = None,
        **kwargs: Any,
    ) -> None:
        sources = source and [os.fspath(each) for each in (source if isinstance(source, list) else [source])]
        own = {
            "setup.data.source": sources[0] if sources and len(sources) == 1 else sources,
            "processing.huggingface_tokenizer": tokenizer and os.fspath(tokenizer),
            "processing.read_hook": read_hook,
            "processing.max_seq_length": max_sequence_length,
            "dataset.use_vsl": use_vsl,
        }
        self._config = config = Config(
            put(preprocessing or {}, {key: each for key, each in own.items() if each is not None})
        )
        if "output_dir" in config.given["setup"]:
            raise ValueError("preprocessing.setup.output_dir: the result goes into the cache. Use cache_dir.")
        if not config.is_for_decoders:
            raise ValueError(
                "preprocessing: DPO, MLM, images, inverted masks and the modes of other families give rows that a "
                "decoder cannot train on. Use `lightning-wse preprocess`, and the family's own processor."
            )
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning_wse", "data")
        self._cache = Path(cache_dir or default).expanduser()
        super().__init__(
            data_dir=self._cache,
            mixture=None,
            sort_files=True,
            max_sequence_length=None,
            use_vsl=config.dataset.use_vsl,
            **kwargs,
        )

    def _open(self) -> Mixture:
        self._sources = [self._sources[0]._replace(folders=[self._prepared()])]
        return super()._open()

    def _planned_length(self) -> int | None:
        return self._config.processing.max_seq_length

    def _use_length(self, length: int, *, is_default: bool) -> None:
        if "max_seq_length" not in self._config.given["processing"]:
            self._config = Config(put(self._config.given, {"processing.max_seq_length": length}))
        elif not is_default:
            check_same("sequence_length", "max_sequence_length", self._planned_length(), length)

    def _where(self) -> str:
        return str(self._config.setup.data.source)

    def _prepared(self) -> Path:
        with needing_extra():
            from lightning_wse.data._preprocess._run import Run

            run = Run(self._config, self._cache)
        fingerprint = run.fingerprint(by_content=True)
        folder = self._cache / fingerprint
        if not is_whole(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Other ranks and other runs wait for the one that came first.
            with (folder / ".turn").open("w") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX)
                if not is_whole(folder):
                    run.write(folder, fingerprint, overwrite=True)
        return folder
