"""Train a classifier on JPEGs in a bucket, survive a SIGTERM, and end with the same weights.

With no URL it runs on a simulated bucket, and needs no account. With a URL it works in a new
folder there. It uploads pictures and trains on two ranks twice: once without a break, and once
with a SIGTERM and a resume. Then it compares the weights.

`train` is the part to copy. docs/guides/train-from-a-bucket.md explains it, and shows how to run
it on your own pictures, with torchrun, --data and --checkpoint.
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
from scratch import URL_HELP, scratch_folder
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import warmfs
from warmfs.torch import FileDataset, HostSampler

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata calls it.


def class_of(url):
    """A picture's class is the name of its folder."""
    return url.split("/")[-2]


def decode(classes, sample):
    picture = Image.open(io.BytesIO(sample.data)).convert("RGB").resize((32, 32))
    pixels = torch.from_numpy(numpy.array(picture)).permute(2, 0, 1) / 255 - 0.5
    return pixels, classes.index(class_of(sample.url))


def leave_process_group(worker_id):
    """Keep a DataLoader worker alive while its rank saves.

    torchrun sends SIGTERM to a rank's whole process group, and the rank fails if a worker dies.
    """
    os.setpgid(0, 0)


def make_loader(data):
    """Return the loader and the number of classes."""
    dataset = FileDataset(f"{data.rstrip('/')}/*/*.jpg")
    classes = sorted({class_of(url) for url in dataset.urls})
    dataset.transform = partial(decode, classes)
    loader = StatefulDataLoader(
        dataset,
        batch_size=16,
        sampler=HostSampler(dataset),
        num_workers=1,
        persistent_workers=True,
        worker_init_fn=leave_process_group,
    )
    return loader, len(classes)


def make_model(class_count):
    torch.manual_seed(0)
    features = [nn.Conv2d(3, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()]
    head = [nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, class_count)]
    return nn.Sequential(*features, *head)


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def save(checkpoint, parts, epoch, step):
    """Only rank 0 writes, because the state is the same on every rank."""
    if dist.get_rank() == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        with warmfs.open(checkpoint, "wb") as file:  # If this fails, the old checkpoint stays.
            torch.save(state | {"epoch": epoch, "step": step}, file)
    dist.barrier()


def resume(checkpoint, parts):
    """Load the checkpoint if there is one. Return the epoch and the step to go on from."""
    try:
        with warmfs.open(checkpoint) as file:
            state = torch.load(file)
    except FileNotFoundError:
        return 0, 0
    for name, part in parts.items():
        part.load_state_dict(state[name])
    report(f"resumed after step {state['step']}")
    return state["epoch"], state["step"]


def train(data, checkpoint, epochs):
    # The handler only records the signal, because a save in mid-step would be inconsistent.
    signals = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))

    loader, class_count = make_loader(data)
    model = make_model(class_count)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    first_epoch, step = resume(checkpoint, parts)

    parallel = nn.parallel.DistributedDataParallel(model)
    for epoch in range(first_epoch, epochs):
        loader.sampler.set_epoch(epoch)
        for pixels, labels in loader:
            loss = nn.functional.cross_entropy(parallel(pixels), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 40 == 0:
                report(f"epoch {epoch}, step {step}: loss {loss.item():.3f}")

            # The signal reaches the ranks at different times, and all must stop at the same step.
            stop = torch.tensor(len(signals))
            dist.all_reduce(stop)
            if stop:
                save(checkpoint, parts, epoch, step)
                report(f"terminated: saved after step {step}")
                return
    save(checkpoint, parts, epochs, step)
    report(f"finished after step {step}")


# The rest is the demonstration and the command line. Your own job needs none of it.


def draw(shape, rng):
    """A JPEG of a light shape on a dark background."""
    canvas = Image.new("RGB", (96, 96), tuple(rng.randrange(80) for _ in range(3)))
    circle = (rng.randrange(32, 64), rng.randrange(32, 64), rng.randrange(20, 32))
    colour = tuple(rng.randrange(150, 256) for _ in range(3))
    sides = {"triangle": 3, "square": 4, "circle": 40}[shape]
    ImageDraw.Draw(canvas).regular_polygon(circle, sides, fill=colour)
    canvas.save(jpeg := io.BytesIO(), "JPEG")
    return jpeg.getvalue()


def launch(data, checkpoint, terminate_at=None):
    """Run two ranks, as torchrun would. Send them SIGTERM when rank 0 prints `terminate_at`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--data", data, "--checkpoint", checkpoint]
        command += ["--rendezvous", f"file://{folder}/ranks"]
        options = {"stdout": subprocess.PIPE, "text": True, "process_group": 0}
        processes = []
        try:
            for rank in "01":
                environment = os.environ | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(subprocess.Popen(command, env=environment, **options))
            for line in processes[0].stdout:
                print(f"  {line}", end="", flush=True)
                if terminate_at and terminate_at in line:
                    for process in processes:
                        os.killpg(process.pid, signal.SIGTERM)
            if any(process.wait() for process in processes):
                sys.exit("A rank failed.")
        finally:
            for process in processes:
                process.kill()


def demonstrate(folder, cache):
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `launch` ends its ranks.
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    warmfs.configure(shared=True, shared_dir=f"{cache}/warmfs")  # The ranks inherit this.

    data, rng = f"{folder}/pictures", random.Random(0)
    shapes = ["circle", "square", "triangle"] * 256
    pictures = {f"{data}/{shape}/{n:04}.jpg": draw(shape, rng) for n, shape in enumerate(shapes)}
    warmfs.filesystem(folder.partition("://")[0]).pipe(pictures)
    print(f"Uploaded {len(pictures)} pictures, {sum(map(len, pictures.values())) / 1e6:.2f} MB.")

    print("Without a break:", flush=True)
    launch(data, f"{folder}/unbroken.pt")
    print("With a SIGTERM:", flush=True)
    launch(data, f"{folder}/resumed.pt", terminate_at="step 40:")
    print("Started again:", flush=True)
    launch(data, f"{folder}/resumed.pt")

    stats = warmfs.stats(job=True)
    read, downloaded = stats.bytes_served / 1e6, stats.bytes_fetched / 1e6
    print(f"The three runs read {read:.2f} MB and downloaded {downloaded:.2f} MB.")
    with warmfs.open(f"{folder}/unbroken.pt") as one, warmfs.open(f"{folder}/resumed.pt") as other:
        unbroken, resumed = torch.load(one)["model"], torch.load(other)["model"]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    print("The weights are identical.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", nargs="?", help=URL_HELP)
    own = parser.add_argument_group("to train on your own pictures, under torchrun")
    own.add_argument("--data", help="the URL of a folder with a folder of JPEGs for each class")
    own.add_argument("--checkpoint", help="the URL to save to, and to resume from")
    own.add_argument("--epochs", type=int, help="default 5")
    own.add_argument("--rendezvous", help="init_process_group's init_method")
    given = parser.parse_args()
    options = {given.data, given.checkpoint, given.epochs, given.rendezvous}

    if "RANK" not in os.environ and options == {None}:
        with scratch_folder(given.url) as folder, tempfile.TemporaryDirectory() as cache:
            demonstrate(folder, cache)
    elif "RANK" in os.environ and given.data and given.checkpoint and not given.url:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", given.rendezvous, rank=rank, world_size=world_size)
        train(given.data, given.checkpoint, 5 if given.epochs is None else given.epochs)
        dist.destroy_process_group()
    else:
        parser.error("to train on your own pictures, give --data and --checkpoint under torchrun")


if __name__ == "__main__":
    main()
