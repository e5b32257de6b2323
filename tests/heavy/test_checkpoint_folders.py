"""The folders that transformers, PEFT, diffusers, accelerate and Lightning save."""

import accelerate
import diffusers
import lightning
import peft
import pytest
import torch
import transformers

from warmfs import checkpoint

sharding = pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
formats = pytest.mark.parametrize("safe", [True, False])


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "max_position_embeddings": 16}
    counts = {"vocab_size": 100, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(**sizes, **counts))


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)


def add_training_state(folder):
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / "optimizer.pt")
    torch.save({"scale": 1.0}, folder / "scaler.pt")


def assert_loads(folder, expected, **options):
    found = checkpoint.load(folder, framework="torch", **options)
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@sharding
@pytest.mark.parametrize(
    ("make", "safe"), [(bert, True), (autoencoder, True), (autoencoder, False)]
)
def test_a_model_beside_its_variant(tmp_path, make, safe, shard_size):
    models = {None: make(), "fp16": make().half()}
    for variant, model in models.items():
        options = {"variant": variant, "max_shard_size": shard_size, "safe_serialization": safe}
        model.save_pretrained(tmp_path / str(variant), **options)
        assert_loads(tmp_path / str(variant), model.state_dict())
        model.save_pretrained(tmp_path / "both", **options)
    add_training_state(tmp_path / "both")
    assert any("-of-" in path.name for path in tmp_path.glob("both/*")) == (shard_size == "4KB")
    for variant, model in models.items():
        assert_loads(tmp_path / "both", model.state_dict(), variant=variant)


@formats
def test_an_adapter(tmp_path, safe):
    model = peft.get_peft_model(bert(), peft.LoraConfig(target_modules=["query"]))
    model.save_pretrained(tmp_path, safe_serialization=safe, save_embedding_layers=False)
    add_training_state(tmp_path)
    assert_loads(tmp_path, peft.get_peft_model_state_dict(model, save_embedding_layers=False))


@formats
def test_accelerates_state_and_model(tmp_path, safe):
    accelerator, model = accelerate.Accelerator(cpu=True), bert()
    model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.save_state(tmp_path / "state", safe_serialization=safe)
    accelerator.save_model(model, tmp_path / "model", "4KB", safe_serialization=safe)
    assert_loads(tmp_path / "state", model.state_dict())
    assert_loads(tmp_path / "model", model.state_dict())


def test_a_pipeline_names_its_parts(tmp_path):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(block_out_channels=(8,), norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(checkpoint.CheckpointError, match="name one of .*'unet'"):
        checkpoint.load(tmp_path)
    assert_loads(tmp_path / "unet", unet.state_dict())


@pytest.mark.filterwarnings("ignore")
def test_lightnings_folder(tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu", default_root_dir=tmp_path, logger=False, max_epochs=1
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(1, 2)))
    expected = model.state_dict(prefix="state_dict.")
    assert_loads(tmp_path / "checkpoints", expected, names=lambda name: "callbacks" not in name)
