"""Load a model from a bucket, train it with checkpoints, and resume after the process is killed.

With no URL it runs on a simulated bucket, and needs no account. With a URL it works in a new
folder there. `train` is the part to copy, and docs/guides/load-save-resume.md explains it.
"""

import argparse
import multiprocessing
import signal
import sys
import warnings

import torch
import torch.distributed.checkpoint as dcp
import transformers
from scratch import URL_HELP, scratch_folder
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from warmfs import checkpoint, gfile
from warmfs.torch import StorageReader, StorageWriter
from warmfs.transformers import from_pretrained, save_pretrained

STEPS = 30
SAVE_EVERY = 10
VOCABULARY = 64

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
warnings.filterwarnings("ignore", "torch.distributed is disabled")  # There is only one process.


def random_batch():
    """Eight runs of consecutive tokens, from which the model learns to count."""
    return (torch.randint(VOCABULARY, (8, 1)) + torch.arange(16)) % VOCABULARY


def training_state(model, optimizer, step):
    """Everything that the next step depends on. Dropout and the batches are random."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "random": torch.get_rng_state(), "step": step}


def train(base, run, kill_at=None):
    """Train the model at the URL `base`. Keep a checkpoint and the result under the URL `run`."""
    torch.manual_seed(0)
    model = from_pretrained(transformers.AutoModelForCausalLM, base).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    step = 0
    if gfile.exists(f"{run}/checkpoint/.metadata"):  # A save writes this file last.
        state = training_state(model, optimizer, step)
        dcp.load(state, storage_reader=StorageReader(f"{run}/checkpoint"))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        torch.set_rng_state(state["random"])
        step = state["step"]
        print(f"  resumed after step {step}", flush=True)

    while step < STEPS:
        tokens = random_batch()
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % SAVE_EVERY == 0:
            state = training_state(model, optimizer, step)
            dcp.save(state, storage_writer=StorageWriter(f"{run}/checkpoint"))
            print(f"  step {step}: loss {loss.item():.3f}, saved", flush=True)
        if step == kill_at:  # This stands in for a preemption.
            print(f"  step {step}: killed", flush=True)
            signal.raise_signal(signal.SIGKILL)

    save_pretrained(model, f"{run}/model")


def demonstrate(folder):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=16, n_embd=32, n_layer=2, n_head=2
    )
    base = f"{folder}/base"
    save_pretrained(transformers.GPT2LMHeadModel(config), base)

    print("Without a break:", flush=True)
    train(base, f"{folder}/unbroken")
    print("In a process that is killed:", flush=True)
    arguments = (base, f"{folder}/resumed", 15)
    process = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
    process.start()
    process.join()
    if process.exitcode != -signal.SIGKILL:
        sys.exit("The process failed before it could be killed.")
    print("Started again:", flush=True)
    train(base, f"{folder}/resumed")

    unbroken = checkpoint.load(f"{folder}/unbroken/model", framework="torch")
    resumed = checkpoint.load(f"{folder}/resumed/model", framework="torch")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    print(f"All {len(resumed)} tensors are identical.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help=URL_HELP)
    with scratch_folder(parser.parse_args().url) as folder:
        demonstrate(folder)
