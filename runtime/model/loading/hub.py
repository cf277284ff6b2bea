"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path

import huggingface_hub as hub  # It loads its submodules only when they are used, so a worker starts no slower.

from runtime.errors import first_line
from runtime.model.loading.schemes import WHAT_TO_USE
from runtime.model.shapes import bundled_shape

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]
_NEEDED_FILES = re.compile(r"\w*(config|token|vocab|merges|chat_template|tekken)|model\.safetensors\.index")


def is_folder(model: str) -> bool:
    """Whether `model` names a local folder. Any other name is taken to be on the hub."""
    return Path(model).expanduser().is_dir()


def _hub_failure(model: str, error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    for cause in (error, error.__cause__):
        if isinstance(cause, GatedRepoError):
            return f"it is gated: accept its terms at https://huggingface.co/{model}, and set HF_TOKEN to your token"
        if isinstance(cause, RevisionNotFoundError):
            return "it has no such revision"
        if isinstance(cause, RepositoryNotFoundError):
            return "it does not exist, or it is private or gated and HF_TOKEN does not give access"
    return first_line(error)


def refuse_gguf(model: str) -> None:
    """Raises if `model` is in the GGUF format, which explains a missing file better than the file's name would."""
    path = Path(model).expanduser()
    is_gguf = any(path.glob("*.gguf")) if path.is_dir() else "gguf" in path.name.lower()
    if is_gguf:
        raise ValueError(f"{model} is in the GGUF format, which is not supported; {WHAT_TO_USE}")


def _download_small_files(model: str, revision: str | None) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES))
    except LocalEntryNotFoundError as error:
        # With the hub out of reach, the cache may have only the files that transformers fetched. Those are enough.
        if cached := getattr(error, "snapshot_path", None):
            return Path(cached)
        # A mirror may have only what transformers asks for, and no listing of a commit.
        for file in hub.model_info(model, revision=revision).siblings or ():
            if _NEEDED_FILES.match(file.rfilename):
                hub.hf_hub_download(model, file.rfilename, revision=revision)
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=True))


def locate(model: str, revision: str | None = None) -> Path:
    """The folder with the model's small files. Weights are fetched later, by whoever needs them."""
    model = str(bundled_shape(model) or model)
    if is_folder(model):
        if revision not in (None, "main"):
            raise ValueError(f"{model} is a folder, so it has no revision {revision!r}")
        return Path(model).expanduser()
    if model.lower().endswith(".gguf"):
        refuse_gguf(model)
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return _download_small_files(model, revision)
    except Exception as error:  # The hub client's errors share no base class.
        refuse_gguf(model)
        cause = _hub_failure(model, error)
        raise ValueError(f"model {model!r} is not a folder, and the hub did not give it: {cause}") from error


def hub_has_file(model: str, folder: Path, filename: str) -> bool:
    """Whether the revision that `locate` gave has that file, which is then downloaded. Offline, the cache answers."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return fetch(model, folder, filename).exists()
    except ValueError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return False
        raise


def fetch(model: str, folder: Path, filename: str) -> Path:
    """The path of a file in the revision that `locate` gave. The file is downloaded if need be."""
    if (folder / filename).exists():
        return folder / filename
    if bundled_shape(model):
        raise ValueError(f"{model} is a bundled shape, which has no weights; load_format dummy gives it random ones")
    if is_folder(model):
        refuse_gguf(model)
        raise ValueError(f"{model} has no {filename}; only safetensors weights are read")
    try:
        return Path(hub.hf_hub_download(model, filename, revision=folder.name))
    except Exception as error:  # The hub client's errors share no base class.
        refuse_gguf(model)
        raise ValueError(f"cannot download {filename} of {model}: {_hub_failure(model, error)}") from error
