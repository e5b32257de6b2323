"""From what a user names to the one file that describes the checkpoint."""

import posixpath
from collections.abc import Callable, Collection
from functools import partial

from warmfs.checkpoint._errors import brief, describe
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._folders import SAVED_MODEL_INDEX, STATE_FILE, choose, usual_names
from warmfs.errors import UnsupportedError

FILE_SUFFIXES = (".safetensors", ".json", ".index", ".pt", ".pth", ".bin", ".pb")


def locate(files: Files, url: str, is_folder: bool, variant: str | None = None) -> str:
    """Open the file that `url` is, or stands for as a prefix or a folder, and return its URL.

    Each wrong guess costs a request, so the likeliest reading of the name is tried first.
    """

    def file() -> str:
        return _opened(files, url)

    def prefix() -> str:
        return _opened(files, f"{url}.index")

    def folder() -> str:
        return _in_folder(files, url, variant)

    def shards() -> str:
        return _opened(files, f"{url}.index.json")

    if is_folder or variant is not None:
        attempts = [folder]
    elif url.endswith(".safetensors"):
        attempts = [file, shards, prefix, folder]
    elif url.endswith(FILE_SUFFIXES):
        attempts = [file, prefix, folder]
    elif url.endswith((".ckpt", f"/{STATE_FILE}")):
        attempts = [prefix, file, folder]
    else:
        attempts = [prefix, folder, file]
    found = _first(attempts)
    if found is None and variant is not None:
        raise FileNotFoundError(describe(url, "no such folder, which `variant` needs"))
    if found is None:
        raise FileNotFoundError(describe(url, "no such checkpoint file, prefix or folder"))
    return found


def current_index(files: Files, folder: str) -> str:
    """Open the index that the folder's state file names, and return its URL."""
    from warmfs.checkpoint._tf_state import MAX_STATE_BYTES, candidates, parse_state

    state = posixpath.join(folder, STATE_FILE)
    recorded = parse_state(files.read_all(state, MAX_STATE_BYTES), state)
    files.forget(state)  # A later save changes it, though this checkpoint is unchanged.
    found = _first([partial(_opened, files, f"{p}.index") for p in candidates(recorded, folder)])
    if found is None:
        raise FileNotFoundError(describe(state, f"it names {brief(recorded)}, which is missing"))
    return found


def _opened(files: Files, url: str) -> str:
    files.open(url)
    return url


def _first(attempts: Collection[Callable[[], str]]) -> str | None:
    """The first result, or None if the store says of each that nothing is there."""
    denied = None
    for attempt in attempts:
        try:
            return attempt()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            pass
        except PermissionError as error:
            # Stores also deny a missing object, to a caller who may read but not list.
            denied = denied or error
    if denied:
        raise denied
    return None


def _in_folder(files: Files, folder: str, variant: str | None) -> str:
    try:
        names, folders = files.children(folder)
    except (PermissionError, UnsupportedError) as list_error:
        guesses = usual_names(variant) + ([SAVED_MODEL_INDEX] if variant is None else [])
        if found := _first([partial(_opened, files, posixpath.join(folder, n)) for n in guesses]):
            return found
        if isinstance(list_error, UnsupportedError):
            raise FileNotFoundError(describe(folder, "it has no file of a usual name")) from None
        raise
    try:
        return _opened(files, posixpath.join(folder, choose(names, folders, folder, variant)))
    except FileNotFoundError:
        # A save has just replaced a single file with shards, or shards with a single file.
        names, folders = files.children(folder)
        return _opened(files, posixpath.join(folder, choose(names, folders, folder, variant)))
