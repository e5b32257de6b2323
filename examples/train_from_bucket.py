"""Train a classifier on JPEGs in a bucket, survive a SIGTERM, and end with the same weights.

    python examples/train_from_bucket.py

needs no account. It fills a simulated bucket with pictures, and trains on two ranks twice: once
without a break, and once with a SIGTERM in the middle and a resume. Then it compares the weights.

`train` is the part to copy. It runs on your own pictures, in one folder for each class:

    WARMFS_SHARED=1 torchrun --nproc-per-node 2 examples/train_from_bucket.py \\
        --data gs://bucket/pictures --checkpoint gs://bucket/run/state.pt

It needs torch, torchdata, numpy and pillow.
"""

import argparse
import io
import os
import random
import signal
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import warmfs
from warmfs.torch import FileDataset, HostSampler

SIDE = 32
BATCH = 16


def class_of(url):
    return url.split("/")[-2]


def decode(labels, sample):
    picture = Image.open(io.BytesIO(sample.data)).convert("RGB").resize((SIDE, SIDE))
    pixels = torch.from_numpy(numpy.array(picture)).permute(2, 0, 1) / 255 - 0.5
    return pixels, labels[class_of(sample.url)]


def leave_process_group(worker):
    """torchrun signals a rank's whole group, and a dead worker would end the rank unsaved."""
    os.setpgid(0, 0)


def train(data, checkpoint, epochs, rendezvous):
    # The handler only takes note. In the middle of a step, the weights and the loader disagree.
    terminated = []
    signal.signal(signal.SIGTERM, lambda *_: terminated.append(True))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=ranks)
    say = partial(print, flush=True) if rank == 0 else lambda text: None

    dataset = FileDataset(f"{data.rstrip('/')}/*/*.jpg")
    labels = {name: n for n, name in enumerate(sorted(set(map(class_of, dataset.urls))))}
    dataset.transform = partial(decode, labels)
    sampler = HostSampler(dataset)
    loader = StatefulDataLoader(
        dataset,
        BATCH,
        sampler=sampler,
        num_workers=1,
        persistent_workers=True,
        worker_init_fn=leave_process_group,
    )

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(labels)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    try:
        with warmfs.open(checkpoint) as file:
            saved = torch.load(file)
    except FileNotFoundError:
        saved = {"epoch": 0, "step": 0}
    else:
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        say(f"resumed after step {saved['step']}")
    step = saved["step"]

    def save(epoch):
        # A HostSampler's state is the same on every rank. A save that fails leaves the last one.
        if rank == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            with warmfs.open(checkpoint, "wb") as file:
                torch.save(state | {"epoch": epoch, "step": step}, file)
        dist.barrier()

    parallel = nn.parallel.DistributedDataParallel(model)
    for epoch in range(saved["epoch"], epochs):
        sampler.set_epoch(epoch)
        for pixels, truth in loader:
            loss = nn.functional.cross_entropy(parallel(pixels), truth)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 20 == 0:
                say(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

            # The signal reaches the ranks at different times, and all must stop at one step.
            stop = torch.tensor(len(terminated))
            dist.all_reduce(stop)
            if stop:
                save(epoch)
                say(f"terminated: saved after step {step}")
                return
    save(epochs)
    say(f"finished after step {step}")


# The rest is the demonstration.


def picture(shape, dice):
    """A JPEG of a light shape on a dark ground."""
    canvas = Image.new("RGB", (96, 96), tuple(dice.randrange(80) for _ in range(3)))
    centre = (dice.randrange(32, 64), dice.randrange(32, 64), dice.randrange(20, 32))
    colour = tuple(dice.randrange(150, 256) for _ in range(3))
    sides = {"triangle": 3, "square": 4, "circle": 40}[shape]
    ImageDraw.Draw(canvas).regular_polygon(centre, sides, fill=colour)
    encoded = io.BytesIO()
    canvas.save(encoded, "JPEG")
    return encoded.getvalue()


def launch(checkpoint, terminate_at=None):
    """Run two ranks, as torchrun would. Send them SIGTERM when rank 0 prints `terminate_at`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--data", "gs://bucket/pictures"]
        command += ["--checkpoint", checkpoint, "--rendezvous", f"file://{folder}/ranks"]
        processes = []
        try:
            for rank in "01":
                place = {"RANK": rank, "LOCAL_RANK": rank}
                place |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
                options = {"stdout": subprocess.PIPE, "text": True, "process_group": 0}
                processes.append(subprocess.Popen(command, env=os.environ | place, **options))
            for line in processes[0].stdout:
                print(f"  {line}", end="", flush=True)
                for process in processes if terminate_at and terminate_at in line else ():
                    os.killpg(process.pid, signal.SIGTERM)
            if any(process.wait() for process in processes):
                sys.exit("a rank failed")
        finally:
            for process in processes:
                process.kill()


def demonstrate():
    from warmfs.testing import GCSServer, Link

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the ranks end with it.
    with GCSServer(link=Link()) as server, tempfile.TemporaryDirectory() as cache:
        server.create_bucket("bucket")
        dice, shapes = random.Random(0), ["circle", "square", "triangle"]
        for number in range(768):
            shape = shapes[number % 3]
            server.put("bucket", f"pictures/{shape}/{number:04}.jpg", picture(shape, dice))
        os.environ.update(
            STORAGE_EMULATOR_HOST=server.url,
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
            WARMFS_SHARED="1",
            WARMFS_SHARED_DIR=f"{cache}/warmfs",
        )

        print("Without a break:", flush=True)
        launch("gs://bucket/unbroken.pt")
        print("With a SIGTERM:", flush=True)
        launch("gs://bucket/broken.pt", terminate_at="step 40:")
        print("Started again:", flush=True)
        launch("gs://bucket/broken.pt")

        downloads = [r for r in server.requests if r.kind == "download" and r.name.endswith(".jpg")]
        print(f"The three runs downloaded {len(downloads)} pictures, of 768.")
        unbroken, broken = (
            torch.load(io.BytesIO(server.get("bucket", name)))["model"]
            for name in ("unbroken.pt", "broken.pt")
        )
    if not all(torch.equal(unbroken[name], broken[name]) for name in unbroken):
        sys.exit("The weights differ.")
    print("The weights are identical.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="the URL of a folder with a folder of JPEGs for each class")
    parser.add_argument("--checkpoint", help="the URL to save to, and to resume from")
    parser.add_argument("--epochs", type=int, help="default 5")
    parser.add_argument("--rendezvous", help="init_process_group's init_method")
    arguments = parser.parse_args()
    if len(sys.argv) == 1:
        return demonstrate()
    if not (arguments.data and arguments.checkpoint and "RANK" in os.environ):
        parser.error("to train on your own pictures, give --data and --checkpoint under torchrun")
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata calls it.
    epochs = 5 if arguments.epochs is None else arguments.epochs
    train(arguments.data, arguments.checkpoint, epochs, arguments.rendezvous)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
