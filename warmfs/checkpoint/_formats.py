"""Recognises a checkpoint's format and reads its index."""

import posixpath
from collections.abc import Callable

from warmfs.checkpoint import _safetensors, _torch_file
from warmfs.checkpoint._errors import bad, brief
from warmfs.checkpoint._files import Files
from warmfs.checkpoint._folders import SAVED_MODEL_INDEX, STATE_FILE
from warmfs.checkpoint._layout import MAX_INDEX_BYTES, Layout
from warmfs.checkpoint._locate import current_index
from warmfs.checkpoint._shard_index import parse_shard_index
from warmfs.checkpoint._torch_archive import ZIP_MAGIC, read_archive

_HEAD_BYTES = 64

_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself",
    b"\x89HDF": "it is HDF5; use h5py on a handle",
    b"GGUF": "it is GGUF",
    b"\x93NUMPY": "it is one NumPy array; use numpy.load on a handle",
    b"\x80": "it may be a plain pickle, which warmfs never loads",
}


def read_layout(files: Files, url: str, wanted: Callable[[str], bool] | None) -> tuple[str, Layout]:
    """The file that lists the tensors of `url`, and its list. Those not wanted may be left out."""
    folder, name = posixpath.split(url)
    head = files.open(url).pread(0, _HEAD_BYTES)
    if not (name.endswith(".index") or _is_torch(head) or _is_safetensors(head)):
        if name == STATE_FILE:
            url = current_index(files, folder)
        elif name.startswith("saved_model.pb"):
            url = posixpath.join(folder, SAVED_MODEL_INDEX)
        elif name.endswith(".json"):
            return url, _sharded(files, url, wanted)
    if url.endswith(".index"):
        from warmfs.checkpoint._tf_bundle import parse_index  # Imports protobuf.

        return url, parse_index(files.read_all(url, MAX_INDEX_BYTES), url.removesuffix(".index"))
    return url, _single(files, url)


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def _is_torch(head: bytes) -> bool:
    is_legacy = head.startswith(b"\x80") and _torch_file.LEGACY_MAGIC in head
    return (head.startswith(ZIP_MAGIC) or is_legacy) and not _is_safetensors(head)


def _single(files: Files, url: str) -> Layout:
    file = files.open(url)
    head = file.pread(0, _HEAD_BYTES)
    if _is_torch(head):
        archive = read_archive(files.stream(url), url) if head.startswith(ZIP_MAGIC) else None
        layout = _torch_file.read_layout(archive, url, file.size) if archive else None
        return layout or _torch_file.read_whole(file, url, file.size)
    if not _is_safetensors(head):
        for magic, hint in _LOOKALIKES.items():
            if head.startswith(magic) and head[8:9] != b"{":
                raise bad(url, f"unknown format: {hint}")
        if ".data-" in posixpath.basename(url):
            raise bad(url, "it is one shard of a TensorFlow checkpoint; open its .index instead")
        if not url.endswith(".safetensors"):
            raise bad(
                url,
                "unknown format: not safetensors, torch.save or TensorFlow V2. "
                + (f"It starts with {head[:16]!r}" if head else "It is empty"),
            )
    size = _safetensors.header_size(head, file.size, url)
    return _safetensors.parse_header(file.pread(_safetensors.PREFIX_BYTES, size), file.size, url)


def _sharded(files: Files, url: str, wanted: Callable[[str], bool] | None) -> Layout:
    weight_map, metadata = parse_shard_index(files.read_all(url, MAX_INDEX_BYTES), url)
    folder = posixpath.dirname(url)
    paths = {shard: posixpath.join(folder, shard) for shard in set(weight_map.values())}
    shard_of = {n: paths[shard] for n, shard in weight_map.items() if not wanted or wanted(n)}
    # No checksum shows that these shards belong to one save, so all are opened at the same moment,
    # which pins their versions.
    needed = {shard: name for name, shard in reversed(shard_of.items())}
    shards = files.open_shards(needed, lambda shard: _single(files, shard))
    entries = {}
    for name, shard in shard_of.items():
        if name not in shards[shard].entries:
            raise bad(shard, f"it is not in this shard, where {brief(url)} puts it", name)
        entries[name] = shards[shard].entries[name]
    for shard, layout in shards.items():
        # transformers, too, loads what a shard holds beyond what its index lists.
        for name in (name for name in layout.entries if name not in weight_map):
            if name in entries:
                raise bad(shard, f"it is in another shard too, and not in {brief(url)}", name)
            entries[name] = layout.entries[name]
        metadata = {**layout.metadata, **metadata}
    kind = "torch" if any(layout.format == "torch" for layout in shards.values()) else "safetensors"
    return Layout(kind, entries, metadata)
