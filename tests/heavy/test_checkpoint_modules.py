"""`load_into`, `device=` and `save` with torch."""

import pytest
import safetensors.torch
import torch

from tests.support import run_script
from warmfs import checkpoint
from warmfs.testing._server._process import ServerProcess


class Tied(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = torch.nn.Embedding(300, 64)
        self.norm = torch.nn.BatchNorm1d(64)
        self.head = torch.nn.Linear(64, 300)
        self.head.weight = self.embedding.weight
        self.norm(torch.randn(5, 64))


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.fixture(params=["safetensors", "torch", "legacy"])
def saved(request, tmp_path):
    if request.param == "safetensors":
        safetensors.torch.save_model(Tied(1), tmp_path / "model.safetensors")
    else:
        is_zip = request.param == "torch"
        torch.save(Tied(1).state_dict(), tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    return tmp_path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("as_dict", [False, True])
def test_parameters_are_filled_where_they_are(saved, dtype, as_dict):
    model = Tied(2).to(dtype)
    places = [parameter.data_ptr() for parameter in model.parameters()]
    assert checkpoint.load_into(model.state_dict() if as_dict else model, saved) == ([], [])
    assert_equal(model.state_dict(), Tied(1).to(dtype).state_dict())
    assert [parameter.data_ptr() for parameter in model.parameters()] == places
    assert model.head.weight is model.embedding.weight and model.head.weight.requires_grad


def test_the_report_is_that_of_load_state_dict(tmp_path):
    state = {"0.weight": torch.ones(2, 2), "1.weight": torch.ones(2), "other": torch.ones(1)}
    checkpoint.save(state, tmp_path)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    assert checkpoint.load_into(model, tmp_path, strict=False) == tuple(
        model.load_state_dict(state, strict=False)
    )


def test_autograd_notices_the_change(saved):
    model = Tied(2)
    loss = model.head(torch.ones(64, requires_grad=True)).sum()
    checkpoint.load_into(model, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_and_other_memory_layouts(tmp_path):
    state = {"a": torch.randn(2, 3, 4, 5), "b": torch.randn(3), "c": torch.randn(3).half()}
    checkpoint.save(state, tmp_path)
    with torch.inference_mode():
        targets = {"b": torch.zeros(3), "c": torch.zeros(3)}
    targets["a"] = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    checkpoint.load_into(targets, tmp_path)
    assert_equal(targets, state | {"c": state["c"].float()})


def test_a_module_whose_state_dict_holds_copies_takes_them_back(saved):
    def copy_all(module, state, prefix, metadata):
        state["head.bias"] = state["head.bias"].clone()

    model = Tied(2)
    model.register_state_dict_post_hook(copy_all)
    checkpoint.load_into(model, saved)
    assert_equal(model.state_dict(), Tied(1).state_dict())


def test_what_cannot_be_filled_is_refused(saved):
    with pytest.raises(ValueError, match=r"meta device: call to_empty"):
        checkpoint.load_into(Tied(2).to("meta"), saved, strict=False)
    with pytest.raises(TypeError, match=r"state_dict\(\) of a SGD"):
        checkpoint.load_into(torch.optim.SGD(Tied(2).parameters()), saved)


def test_device_gives_torch_tensors_and_keeps_ties(saved):
    on_cpu = checkpoint.load(saved, device="cpu")
    assert_equal(on_cpu, checkpoint.load(saved, framework="torch"))
    for moved in (
        checkpoint.load(saved, device="meta"),
        dict(checkpoint.iter_tensors(saved, device="meta")),
    ):
        assert {n: (t.shape, t.dtype, t.is_meta) for n, t in moved.items()} == {
            n: (t.shape, t.dtype, True) for n, t in on_cpu.items()
        }
        assert len(set(map(id, moved.values()))) == len(set(map(id, on_cpu.values())))
    with pytest.raises(RuntimeError, match="nowhere"):
        checkpoint.load(saved, device="nowhere")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it takes a GPU")
def test_on_a_gpu(saved):
    expected = checkpoint.load(saved, framework="torch")
    assert_equal(checkpoint.load(saved, device="cuda"), {n: t.cuda() for n, t in expected.items()})
    checkpoint.load_into(model := Tied(2).cuda().half(), saved)
    assert_equal(model.state_dict(), Tied(1).cuda().half().state_dict())


@pytest.mark.parametrize("wait", [False, True])
def test_safetensors_reads_the_torch_tensors_that_were_saved(tmp_path, wait):
    grid = torch.randn(6, 8)
    types = (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64, torch.uint16)
    state = dict(Tied(1).named_parameters(remove_duplicate=False)) | {
        **{str(dtype): grid.abs().to(dtype) for dtype in types},
        "transposed": grid.T,
        "scalar": grid[0, 0],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "large": torch.randn(3000, 2000).T,
    }
    checkpoint.save_async(state, tmp_path).result() if wait else checkpoint.save(state, tmp_path)
    plain = {n: t.detach().resolve_conj().contiguous().clone() for n, t in state.items()}
    found = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert safetensors.torch.save(found) == safetensors.torch.save(plain)
    assert checkpoint.open(tmp_path).metadata == {"format": "pt"}
    with pytest.raises(TypeError, match="'w' is not a dense tensor"):
        checkpoint.save({"w": grid.to_sparse()}, tmp_path)


GROWTH = """
    import re, sys, torch
    from warmfs import checkpoint

    def mebibytes(field):
        return int(re.search(rf"{field}:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

    def growth(work):
        open("/proc/self/clear_refs", "w").write("5")
        before = mebibytes("VmRSS")
        work()
        print(mebibytes("VmHWM") - before)

    url = "gs://bucket/model"
    checkpoint.save({"w": torch.ones(1)}, url)
    model = {f"w{n}": torch.full((1024, 2048), float(n)) for n in range(64)}
    half = {name: tensor.half() for name, tensor in model.items()}
    growth(lambda: checkpoint.save(model, url))
    growth(lambda: checkpoint.load_into(model, url))
    growth(lambda: checkpoint.load_into(half, url))
    growth(lambda: sum(1 for _ in checkpoint.iter_tensors(url, max_bytes="64MiB")))
"""


def test_no_second_copy_of_512_mib():
    with ServerProcess() as server:
        server.put("bucket", "first", b"")
        output = run_script(GROWTH, STORAGE_EMULATOR_HOST=server.url)
    save, in_place, cast, iterate = map(int, output.split())
    assert save < 200 and in_place < 32 and cast < 170 and iterate < 100, output
