"""Writes that are published together, at the end of a block."""

from typing import Any

import fsspec.transaction

from warmfs._core.write.file import commit_together


class Transaction(fsspec.transaction.Transaction):
    """Belongs to one thread. A nested block joins the outer one, unless an exception leaves it.

    Nothing is published unless every file is complete. The files then appear one by one, and if
    one fails, those after it are discarded.
    """

    def __init__(self, fs: Any, **kwargs: Any) -> None:
        super().__init__(fs, **kwargs)
        self._marks: list[int] = []
        """For each open block, the number of files that came before it."""

    def __enter__(self) -> "Transaction":
        self._marks.append(len(self.files))
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        mark = self._marks.pop() if self._marks else 0
        if not self._marks:
            self.complete(commit=kind is None)
        while kind and len(self.files) > mark:
            self.files.pop().discard()

    def start(self) -> None:
        self.fs._transaction = self
        self.fs._intrans = True

    def complete(self, commit: bool = True) -> None:
        files = list(self.files)
        self.files.clear()
        self._marks.clear()
        self.fs._intrans, self.fs._transaction = False, None
        try:
            if commit:
                commit_together(files)
        finally:
            for file in files:
                file.discard()


class Started:
    """A transaction whose block has already begun, so that `with` only has to end it."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction.__enter__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transaction, name)

    def __enter__(self) -> Transaction:
        return self._transaction

    def __exit__(self, *exception: Any) -> None:
        self._transaction.__exit__(*exception)
