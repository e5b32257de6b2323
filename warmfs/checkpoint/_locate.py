"""From what a user names to the one file that describes the checkpoint."""

import posixpath
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from functools import partial

from warmfs.checkpoint._files import Files
from warmfs.checkpoint._layout import bad, brief, describe

STATE_FILE = "checkpoint"
SAVED_MODEL_INDEX = "variables/variables.index"

FILE_SUFFIXES = (".safetensors", ".json", ".index", ".pt", ".pth", ".bin", ".pb")
_USUAL_NAMES = (  # In the order in which transformers looks.
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PATTERNS = (
    "*.safetensors.index.json",
    "*.safetensors",
    "*.bin.index.json",
    "*.index",
    "*.pt",
    "*.pth",
)
_ONE_OF_SEVERAL = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.")


def locate(files: Files, url: str, is_folder: bool) -> str:
    """Open the file that `url` is, or stands for as a prefix or a folder, and return its URL.

    Each wrong guess costs a request, so the likeliest reading of the name is tried first.
    """

    def file() -> str:
        return _opened(files, url)

    def prefix() -> str:
        return _opened(files, f"{url}.index")

    def folder() -> str:
        return _in_folder(files, url)

    if is_folder:
        attempts = [folder]
    elif url.endswith(FILE_SUFFIXES):
        attempts = [file, prefix, folder]
    elif url.endswith((".ckpt", f"/{STATE_FILE}")):
        attempts = [prefix, file, folder]
    else:
        attempts = [prefix, folder, file]
    found = _first(attempts)
    if found is None:
        raise FileNotFoundError(describe(url, "no such checkpoint file, prefix or folder"))
    return found


def current_index(files: Files, folder: str) -> str:
    """Open the index that the folder's state file names, and return its URL."""
    from warmfs.checkpoint._tf_state import MAX_STATE_BYTES, candidates, parse_state

    state = posixpath.join(folder, STATE_FILE)
    recorded = parse_state(files.read_all(state, MAX_STATE_BYTES), state)
    files.forget(state)  # A later save moves it on, and leaves this checkpoint as it is.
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
            # Stores say this of a missing object too, to someone who may read but not list.
            denied = denied or error
    if denied:
        raise denied
    return None


def _in_folder(files: Files, folder: str) -> str:
    try:
        names, folders = files.children(folder)
    except PermissionError:
        guesses = (STATE_FILE, *_USUAL_NAMES, SAVED_MODEL_INDEX)
        if found := _first([partial(_opened, files, posixpath.join(folder, n)) for n in guesses]):
            return found
        raise
    return _opened(files, posixpath.join(folder, choose(names, folders, folder)))


def choose(names: Collection[str], folders: Collection[str], folder: str) -> str:
    """The file to open in a folder that holds these. Never a guess between two. No I/O."""
    for name in (STATE_FILE, *_USUAL_NAMES):
        if name in names:
            return name
    if "variables" in folders and any(name.startswith("saved_model.pb") for name in names):
        return SAVED_MODEL_INDEX
    for pattern in _PATTERNS:
        matches = sorted(name for name in names if fnmatchcase(name, pattern) and name[0] != ".")
        if any(map(_ONE_OF_SEVERAL.search, matches)):
            raise bad(folder, f"it holds shards such as {brief(matches[0])}, but not their index")
        if len(matches) > 1:
            raise bad(folder, f"it holds several checkpoints; name one of {brief(matches)}")
        if matches:
            return matches[0]
    if ".metadata" in names:
        raise bad(folder, "it is a distributed checkpoint: use torch.distributed.checkpoint.load")
    raise bad(folder, f"unknown format: no checkpoint among {brief(sorted([*names, *folders]))}")
