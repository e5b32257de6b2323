"""fsspec's methods, as calls to the engine.

Each module adds one group of methods to `BaseFileSystem`, and `WarmFileSystem` combines them. They
hold only what is particular to fsspec: its keywords, its defaults and its info dicts.
"""
