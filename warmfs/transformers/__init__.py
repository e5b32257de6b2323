"""Loads and saves the models, tokenizers, processors and configs of transformers at any URL."""

from warmfs.transformers._load import from_pretrained
from warmfs.transformers._save import save_pretrained

__all__ = ["from_pretrained", "save_pretrained"]
