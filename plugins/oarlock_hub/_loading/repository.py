"""A model's files: in a folder of the user's, or fetched from the Hub at one commit."""

from __future__ import annotations

import contextlib
import json
import re
from logging import ERROR
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs

if TYPE_CHECKING:
    from collections.abc import Iterator

NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*|\w[\w-]*)(?:@(.+))?")
CONFIG = "config.json"
DESCRIPTIONS = (
    CONFIG,
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "p*rocessor_config.json",
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
)
"""The small files that say what a model is. Nothing that can hold code is ever fetched."""

LOCAL = {"trust_remote_code": False, "local_files_only": True}
"""What transformers is told whenever it reads a repository."""
OTHERWISE = "Build it in Python, and give oarlock.hub.load the module with an input_spec"

_WEIGHTS = (
    ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors"),
    ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin"),
)
_ONNX_FILES = ("onnx/model.onnx", "model.onnx")


@attrs.frozen
class Repository:
    """`commit` is `None` for a folder, which has all its files already."""

    name: str
    folder: Path
    commit: str | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        if not (folder / CONFIG).is_file():
            raise FileNotFoundError(
                f"{folder} has no {CONFIG}, so it is no Hugging Face model; give the folder that "
                "save_pretrained wrote, or a model file"
            )
        return cls(folder.resolve().name, folder)

    @classmethod
    def on_hub(cls, name: str, revision: str | None) -> Self:
        import huggingface_hub

        with _explained(name, revision):
            folder = Path(huggingface_hub.hf_hub_download(name, CONFIG, revision=revision)).parent
        found = cls(name, folder, folder.name)
        found.fetch(*DESCRIPTIONS)
        return found

    def fetch(self, *patterns: str) -> None:
        """Those of these files that exist."""
        if self.commit is None:
            return
        import huggingface_hub
        from huggingface_hub import logging
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

        # It warns of patterns that match nothing, and only new weights take long enough for a progress bar.
        is_quick = CONFIG in patterns or any((self.folder / name).exists() for name in patterns[:2])
        level, hides = logging.get_verbosity(), is_quick and not are_progress_bars_disabled()
        logging.set_verbosity(ERROR)
        try:
            with (
                _explained(self.name, self.commit),
                disable_progress_bars() if hides else contextlib.nullcontext(),
            ):
                huggingface_hub.snapshot_download(
                    self.name, revision=self.commit, allow_patterns=list(patterns)
                )
        finally:
            logging.set_verbosity(level)

    def json(self, name: str) -> Any:
        """`{}` if there is no such file."""
        if not (file := self.folder / name).is_file():
            return {}
        try:
            return json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON ({error}); copy or save the model again") from error

    def weights(self, subfolder: str = "") -> Path | None:
        """torch's, once they are fetched: the only file, or the index of several."""
        for names in _WEIGHTS:
            self.fetch(*(Path(subfolder, name).as_posix() for name in names))
            for file in (self.folder / subfolder / name for name in names[:2]):
                if file.is_file():
                    return file
        return None

    def published_onnx(self) -> Path | None:
        for name in _ONNX_FILES:
            self.fetch(name, f"{name}[._]data*")
            if (file := self.folder / name).is_file():
                return file
        return None


@contextlib.contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated; accept its terms on its page on the Hub, and log in with `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} is not a file or folder here, and the Hub has no such model; check the spelling, or log "
            "in with `hf auth login` if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision}; give a branch, tag or commit") from error
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(
            f"{name} has no {CONFIG}, so it is no transformers model; download its ONNX file, if it has one, "
            "and give that"
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled) as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            advice = "check the name, and your login" if status in (401, 403) else "try again later"
            raise OSError(
                f"{name} is not here, and the Hub refused it with HTTP {status}; {advice}"
            ) from error
        raise ConnectionError(
            f"the Hub cannot be reached, and {name} is not in the cache ({cause or error}); check the "
            "network and HF_HUB_OFFLINE, or give the model's folder"
        ) from error
