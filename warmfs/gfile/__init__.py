"""`tf.io.gfile` without TensorFlow: local paths, gs://, s3:// and any plugin's scheme."""

from warmfs.gfile import errors
from warmfs.gfile._changes import copy, makedirs, mkdir, remove, rename, rmtree
from warmfs.gfile._file import GFile
from warmfs.gfile._glob import glob
from warmfs.gfile._queries import (
    FileStatistics,
    exists,
    get_registered_schemes,
    isdir,
    join,
    listdir,
    stat,
    walk,
)

__all__ = [
    "FileStatistics",
    "GFile",
    "copy",
    "errors",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]
