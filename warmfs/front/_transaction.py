"""Writes that are published together, at the end of a block."""

from typing import Any

import fsspec.transaction


class Transaction(fsspec.transaction.Transaction):
    """Belongs to one thread. A nested block joins the outer one.

    Nothing is published unless every file is complete. The files then appear one by one, and if
    one fails, those after it are discarded.
    """

    def __init__(self, fs: Any, **kwargs: Any) -> None:
        super().__init__(fs, **kwargs)
        self._depth = 0

    def __enter__(self) -> "Transaction":
        if not self._depth and self.fs._intrans:
            self._depth = 1  # `start_transaction` opened it, and `end_transaction` ends it.
        self._depth += 1
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self.complete(commit=kind is None)

    def start(self) -> None:
        self.fs._intrans, self.fs._transaction = True, self

    def complete(self, commit: bool = True) -> None:
        # One that is already discarded failed in plain sight, and its owner chose to go on.
        files = [file for file in self.files if not file.discarded]
        self.files.clear()
        self._depth = 0
        self.fs._intrans, self.fs._transaction = False, None
        try:
            if commit:
                for file in files:
                    file.check_complete()
                for file in files:
                    file.commit()
        finally:
            for file in files:
                file.discard()
