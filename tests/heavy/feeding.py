"""What the tests of `warmfs.torch` give to their workers, which must be able to import it."""

import io
import itertools
import json
import tarfile
import threading
from contextlib import suppress

import warmfs
from tests.support import content, run_script
from warmfs.testing import Fault

PRELUDE = """
    import json, sys, warnings
    import torch
    from torch.utils.data import DataLoader
    from tests.heavy.feeding import *
    from warmfs.torch import *

    for noise in ("This DataLoader will create", ".* use of fork", "'set_vital' is deprecated"):
        warnings.filterwarnings("ignore", noise)
    url, options, *arguments = sys.argv[1:]
    options = json.loads(options)
"""


def run_job(script, store, *arguments, **environment):
    """The JSON that a script prints. Forking the test's process would copy the server's sockets."""
    return json.loads(run_script(PRELUDE + script, *store.arguments(""), *arguments, **environment))


def numbered(count, size=1000):
    return {f"{number:04}.bin": content(size, number) for number in range(count)}


def checked(sample):
    """The number of one of those files, if it has the right bytes."""
    number = int(sample.url[-8:-4])
    assert sample.data == content(len(sample.data), number) != b""
    return number


def jsonl_shards(lengths):
    """Shards of so many lines, which count up from 0 through all of them."""
    numbers = iter(range(sum(lengths)))
    return {
        f"{shard:02}.jsonl": "".join(f"{next(numbers)}\n" for _ in range(length)).encode()
        for shard, length in enumerate(lengths)
    }


def lines(file):
    return map(json.loads, file)


def tar_of(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def webdataset_samples(file):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    return group_by_keys(tar_file_expander([{"url": file.name, "stream": file}]))


class OwnDataset:
    """What a user may have already: it opens one file at a time."""

    def __init__(self, folder, count, options):
        self.folder, self.count, self.options = folder, count, options

    def url_of(self, index):
        return f"{self.folder}{index:04}.bin"

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with warmfs.open(self.url_of(index), **self.options) as file:
            assert file.read() == content(file.size, int(index))
        return index


def check_resuming(make, epochs=2):
    """Stop after every batch and every epoch, and check that a new loader gives all the rest.

    `make()` returns a `StatefulDataLoader`, and what has the `set_epoch`.
    """

    def run(loader, epochal, first, states=None):
        batches = []
        for epoch in range(first, epochs):
            epochal.set_epoch(epoch)
            for batch in loader:
                batches.append(batch.tolist() if hasattr(batch, "tolist") else batch)
                if states is not None:
                    states.append((len(batches), epoch, _through_a_file(loader.state_dict())))
            if states is not None and epoch + 1 < epochs:
                states.append((len(batches), epoch + 1, _through_a_file(loader.state_dict())))
        return batches

    states = []
    unbroken = run(*make(), 0, states)
    for done, epoch, state in states:
        loader, epochal = make()
        loader.load_state_dict(state)
        assert run(loader, epochal, epoch) == unbroken[done:], (done, epoch)
    return unbroken


def _through_a_file(state):
    import torch

    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def overlapping(server, count):
    """Hold the next downloads until `count` are under way. Otherwise the result is `broken`."""
    barrier = threading.Barrier(count, timeout=20)

    def wait(request):
        with suppress(threading.BrokenBarrierError):
            barrier.wait()

    server.inject(Fault(kind="download", before=wait, times=count))
    return barrier


def flat(lists):
    return list(itertools.chain(*lists))
