import errno
import pickle
import sys
import types

import pytest

from warmfs import errors as ours
from warmfs import gfile
from warmfs.gfile import errors
from warmfs.gfile._translate import translate


@pytest.mark.parametrize(
    ("original", "kind"),
    [
        (ours.not_found("p"), errors.NotFoundError),
        (ours.os_error(errno.EISDIR, "p"), errors.FailedPreconditionError),
        (ours.os_error(errno.ENOSPC, "p"), errors.ResourceExhaustedError),
        (ours.os_error(errno.EIO, "p"), errors.UnknownError),
        (ours.changed("p"), errors.FailedPreconditionError),
        (ours.ChecksumError("bad"), errors.DataLossError),
        (ours.WriteDeniedError("no"), errors.PermissionDeniedError),
        (ours.UnsupportedError("no"), errors.UnimplementedError),
        (ours.PluginError("no"), errors.UnimplementedError),
        (TimeoutError("slow"), errors.DeadlineExceededError),
        (ConnectionError("cut"), errors.UnavailableError),
        (ValueError("bad"), errors.InvalidArgumentError),
    ],
)
def test_an_error_has_both_classes_and_survives_pickling(original, kind):
    made = translate(original)
    for error in (made, pickle.loads(pickle.dumps(made))):
        assert all(isinstance(error, each) for each in (kind, type(original), OSError))
        assert error.message == str(error) == str(original)
        assert error.error_code == kind.error_code
        assert error.errno == getattr(original, "errno", None)
        assert error.filename == getattr(original, "filename", None)


def test_callers_can_raise_them_as_in_tensorflow():
    error = pickle.loads(pickle.dumps(errors.NotFoundError(None, None, "gone")))
    assert (type(error), error.message, error.error_code) == (errors.NotFoundError, "gone", 5)
    assert pickle.loads(pickle.dumps(errors.OpError(None, None, "x", 13))).error_code == 13


def test_an_imported_tensorflow_catches_them(tmp_path, monkeypatch):
    class OpError(Exception):
        message = error_code = op = node_def = property(lambda self: self._never_set)

    module = types.SimpleNamespace(NotFoundError=type("NotFoundError", (OpError,), {}))
    monkeypatch.setitem(sys.modules, "tensorflow.python.framework.errors_impl", module)
    with pytest.raises(module.NotFoundError) as caught:
        gfile.stat(tmp_path / "missing")
    assert isinstance(caught.value, errors.NotFoundError)
    assert (caught.value.error_code, caught.value.op) == (5, None)
    assert "missing" in pickle.loads(pickle.dumps(caught.value)).message
