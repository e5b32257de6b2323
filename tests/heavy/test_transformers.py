"""`warmfs.transformers` gives what transformers gives from a folder on disk."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers as tf

import warmfs
from tests import loopback
from tests.heavy.ranks import Ranks
from tests.support import KIB, MIB, run_script
from warmfs.errors import ChecksumError
from warmfs.testing import Fault
from warmfs.testing._server._process import ServerProcess
from warmfs.transformers import from_pretrained, save_pretrained

URL = "gs://bucket/model"
IDS = torch.tensor([[5, 6, 7, 8]])
PUBLIC = {
    "distilbert/distilgpt2": tf.AutoModelForCausalLM,
    "google-t5/t5-small": tf.AutoModelForSeq2SeqLM,
    "sentence-transformers/all-MiniLM-L6-v2": tf.BertModel,
}
DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*"]
for name in sys.argv[1:]:
    print(snapshot_download(name, allow_patterns=files))
"""


@pytest.fixture(scope="module")
def public():
    """The folder of each public model, which the Hub's own client has fetched."""
    environment = loopback.ORIGINAL_ENVIRONMENT | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", DOWNLOAD, *PUBLIC]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return dict(zip(PUBLIC, map(Path, lines[-len(PUBLIC) :]), strict=True))


@pytest.fixture(autouse=True)
def scratch(server, tmp_path, monkeypatch):
    """The temporary folder."""
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    return scratch


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


def upload(server, folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        server.put("bucket", f"model/{path.relative_to(folder)}", path.read_bytes())


def tiny(seed=0, **more):
    torch.manual_seed(seed)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 100} | more
    return tf.GPT2LMHeadModel(tf.GPT2Config(bos_token_id=1, eos_token_id=2, **sizes)).eval()


def assert_same_model(found, expected):
    assert type(found) is type(expected)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert {type(parameter) for parameter in found.parameters()} == {torch.nn.Parameter}
    assert len(list(found.parameters())) == len(list(expected.parameters()))  # Ties are kept.
    inputs = {"decoder_input_ids": IDS} if found.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(found(IDS, **inputs)[0], expected(IDS, **inputs)[0])
    if expected.can_generate():
        assert settings(found.generation_config) == settings(expected.generation_config)


def settings(config):
    found = config.to_dict().items()
    return {name: value for name, value in found if not name.startswith(("_", "output_"))}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_models_whole_in_bf16_and_sharded(server, public, name):
    cls, folder = PUBLIC[name], public[name]
    upload(server, folder)
    for dtype in (torch.bfloat16, "auto"):
        expected = cls.from_pretrained(folder, dtype=dtype)
        server.clear_log()
        assert_same_model(from_pretrained(cls, URL, dtype=dtype), expected)
        assert server.bytes_sent < (folder / "model.safetensors").stat().st_size + 256 * KIB
    save_pretrained(expected, URL, max_shard_size="40MB")
    assert "model/model.safetensors" not in server.names("bucket")
    assert_same_model(from_pretrained(cls, URL), expected)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_tokenizers_and_configs(server, public, name):
    for path in public[name].glob("*.json"):
        server.put("bucket", f"model/{path.name}", path.read_bytes())
    server.put("bucket", "model/model.safetensors", bytes(MIB))
    expected = tf.AutoTokenizer.from_pretrained(public[name])
    for cls in (tf.AutoTokenizer, type(expected)):
        tokenizer = from_pretrained(cls, URL, model_max_length=9)
        assert tokenizer("Warm files").data == expected("Warm files").data
        assert (tokenizer.model_max_length, tokenizer.name_or_path) == (9, URL)
    save_pretrained(tokenizer, f"{URL}2")
    tokenizer = from_pretrained(tf.AutoTokenizer, f"{URL}2")
    assert tokenizer("Warm files").data == expected("Warm files").data
    config = tf.AutoConfig.from_pretrained(public[name], vocab_size=7)
    for cls in (tf.AutoConfig, type(config)):
        assert settings(from_pretrained(cls, URL, vocab_size=7)) == settings(config)
    assert not [r for r in server.requests if r.name == "model/model.safetensors"]
    assert from_pretrained(tf.AutoConfig, f"{URL}/config.json").model_type == config.model_type


def test_a_processor_with_its_chat_templates(public):
    tokenizer = tf.AutoTokenizer.from_pretrained(public["distilbert/distilgpt2"])
    templates = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    saved = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=7), tokenizer)
    saved.chat_template = templates
    save_pretrained(saved, URL)
    processor = from_pretrained(tf.AutoProcessor, URL)
    assert type(processor) is type(saved) and processor.feature_extractor.feature_size == 7
    assert processor.chat_template == templates


def test_no_weight_touches_the_disk(server, disk, scratch):
    tiny().save_pretrained(disk)
    upload(server, disk)
    seen = []
    look = Fault(before=lambda _: seen.extend(p.name for p in scratch.rglob("*") if p.is_file()))
    server.inject(look)
    model = from_pretrained(tf.AutoModelForCausalLM, URL)
    assert set(seen) == {"config.json", "generation_config.json"}
    assert not list(scratch.iterdir()) and model.name_or_path == model.config.name_or_path == URL


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (tf.AutoModel, {}),
        (tf.GPT2LMHeadModel, {"dtype": "float16", "attn_implementation": "eager"}),
        (tf.AutoModelForCausalLM, {"subfolder": "inner"}),
        (tf.AutoModelForCausalLM, {"variant": "other", "device_map": "cpu"}),
        (tf.AutoModelForCausalLM, {"use_safetensors": False}),
        (tf.AutoModelForCausalLM, {"n_layer": 1, "use_cache": False}),
        (tf.GPT2LMHeadModel, {"use_cache": False}),
        (tf.GPT2LMHeadModel, {"config": tiny(n_layer=1).config}),
        (tf.AutoModelForCausalLM, {"generation_config": tf.GenerationConfig(max_length=5)}),
        (tf.AutoModelForSequenceClassification, {"num_labels": 5}),
    ],
)
def test_arguments_mean_what_they_do_on_disk(server, disk, cls, keywords):
    model = tiny(1)
    model.generation_config.update(do_sample=True, temperature=0.5)
    model.save_pretrained(disk)
    tiny(2).save_pretrained(disk / "inner")
    model.generation_config.save_pretrained(disk / "inner")
    tiny(3).save_pretrained(disk / "more", variant="other", max_shard_size="100KB")
    for path in disk.glob("more/model*"):
        path.rename(disk / path.name)
    torch.save(tiny(4).state_dict(), disk / "pytorch_model.bin")
    upload(server, disk)
    results = []
    for load in (
        lambda **k: from_pretrained(cls, URL, **k),
        lambda **k: cls.from_pretrained(disk, **k),
    ):
        torch.manual_seed(0)
        results.append(load(output_loading_info=True, **keywords))
    assert_same_model(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_generation_settings_in_an_old_config(server, disk):
    tiny().save_pretrained(disk)
    (disk / "generation_config.json").unlink()
    config = json.loads((disk / "config.json").read_text()) | {"num_beams": 4, "max_length": 9}
    (disk / "config.json").write_text(json.dumps(config))
    upload(server, disk)
    model = from_pretrained(tf.AutoModelForCausalLM, URL)
    assert model.generation_config.num_beams == 4
    assert_same_model(model, tf.AutoModelForCausalLM.from_pretrained(disk))


def test_weights_that_transformers_merges_or_keeps_in_float32(server, disk):
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    experts = tf.MixtralConfig(num_attention_heads=8, num_local_experts=12, **sizes)
    t5 = tf.T5Config(vocab_size=100, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0)
    for model in (tf.MixtralForCausalLM(experts), tf.T5ForConditionalGeneration(t5)):
        model.save_pretrained(disk)
        save_pretrained(model, URL)
        assert (
            server.get("bucket", "model/model.safetensors")
            == (disk / "model.safetensors").read_bytes()
        )
        expected = type(model).from_pretrained(disk, dtype="float16")
        assert_same_model(from_pretrained(type(model), URL, dtype="float16"), expected)


def test_an_adapter_finds_its_base_in_the_bucket(disk):
    import peft

    save_pretrained(tiny(), URL)
    lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(from_pretrained(tf.AutoModelForCausalLM, URL), lora).eval()
    save_pretrained(tuned, f"{URL}-lora", save_embedding_layers=False)
    found = from_pretrained(tf.AutoModelForCausalLM, f"{URL}-lora")
    assert torch.equal(found(IDS)[0], tuned(IDS)[0]) and not torch.equal(
        found(IDS)[0], tiny()(IDS)[0]
    )


def test_an_adapter_keeps_the_embeddings_that_were_resized(server):
    import peft

    save_pretrained(tiny(), URL)
    base = from_pretrained(tf.AutoModelForCausalLM, URL, config=URL)
    base.resize_token_embeddings(120)
    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    save_pretrained(peft.get_peft_model(base, lora), f"{URL}-lora")
    saved = warmfs.checkpoint.open(f"{URL}-lora")
    assert saved["base_model.model.transformer.wte.weight"].shape == (120, 32)


CODE = """
import os, transformers
open(os.environ["MARK"], "w").close()
class Config(transformers.GPT2Config):
    model_type = "own"
class Model(transformers.GPT2LMHeadModel):
    config_class = Config
"""
LOAD_CODE = """
    import os, sys, transformers, warmfs.transformers
    sys.stderr = sys.stdout
    def load(**keywords):
        return warmfs.transformers.from_pretrained(
            transformers.AutoModelForCausalLM, "gs://bucket/model", **keywords
        )
    try:
        load()
    except ValueError as error:
        has_run = os.path.exists(os.environ["MARK"])
        print("refused:", "trust_remote_code=True" in str(error), has_run)
    model = load(trust_remote_code=True)
    print("loaded:", type(model).__name__, float(model.lm_head.weight.detach().sum()))
"""


def test_remote_code_runs_only_when_it_is_trusted(server, disk, tmp_path):
    tiny().save_pretrained(disk)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((disk / "config.json").read_text())
    (disk / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    (disk / "own.py").write_text(CODE)
    upload(server, disk)
    output = run_script(LOAD_CODE, MARK=tmp_path / "ran", HF_HOME=tmp_path / "hf", HF_HUB_OFFLINE=1)
    assert "refused: True False" in output
    assert f"loaded: Model {float(tiny().lm_head.weight.detach().sum())}" in output


def test_errors_name_their_cause_and_leave_nothing(server, disk, scratch):
    cls = tf.AutoModelForCausalLM
    with pytest.raises(FileNotFoundError):
        from_pretrained(cls, URL)
    tiny(n_embd=256).save_pretrained(disk)
    upload(server, disk)
    with pytest.raises(FileNotFoundError, match=r"none of \['model.fp16.safetensors'"):
        from_pretrained(cls, URL, variant="fp16")
    with pytest.raises(ValueError, match="gguf_file needs real files"):
        from_pretrained(cls, URL, gguf_file="model.gguf")
    with pytest.raises(TypeError, match="expected a class"):
        from_pretrained(URL, cls)
    for effect, error in (({"flip_bit": True}, ChecksumError), ({"status": 403}, PermissionError)):
        server.inject(
            Fault(
                when=lambda r: not (r.range or "bytes=0").startswith("bytes=0"), times=1, **effect
            )
        )
        with pytest.raises(error):
            from_pretrained(cls, URL)
    server.delete("bucket", "model/config.json")
    with pytest.raises(FileNotFoundError, match="no config.json"):
        from_pretrained(cls, URL)
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_saves_replace_each_other_whole_and_transformers_reads_them(server, variant):
    def saved():
        with warmfs.local_path(URL) as path:
            return tf.GPT2LMHeadModel.from_pretrained(path, variant=variant)

    for seed, size in enumerate(("100KB", "100KB", "5GB", "100KB")):
        save_pretrained(tiny(seed), URL, max_shard_size=size, variant=variant)
        assert_same_model(saved(), tiny(seed))
        assert len(server.names("bucket")) == (3 if size == "5GB" else 6)
    server.inject(Fault(kind="upload", skip=2, status=400))
    with pytest.raises(OSError):
        save_pretrained(tiny(9, n_embd=64), URL, max_shard_size="100KB", variant=variant)
    assert_same_model(saved(), tiny(3))
    assert not os.path.exists("gs:")


def test_transformers_reads_what_checkpoint_save_wrote(disk):
    save_pretrained(tiny().config, disk)
    save_pretrained(tiny().generation_config, disk)
    warmfs.checkpoint.save(tiny().state_dict(), disk, max_shard_size="100KB")
    assert_same_model(tf.GPT2LMHeadModel.from_pretrained(disk), tiny())


def load_together(rank, options):
    group = torch.distributed.group.WORLD
    model = from_pretrained(tf.AutoModelForCausalLM, URL, group=group, storage_options=options)
    assert_same_model(model, tiny(n_embd=512))


def test_a_group_downloads_the_weights_once(server, gcs_options, disk, tmp_path):
    tiny(n_embd=512).save_pretrained(disk)
    upload(server, disk)
    with Ranks(2, tmp_path) as ranks:
        ranks.join().run(load_together, gcs_options)
    assert server.bytes_sent < (disk / "model.safetensors").stat().st_size + 512 * KIB


PEAK = """
    import re, sys, transformers
    from warmfs.transformers import from_pretrained
    sys.stderr = open("/dev/null", "w")

    def size(field):
        return int(re.search(rf"{field}:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

    cls = transformers.AutoModelForCausalLM
    from_pretrained(cls, "gs://bucket/tiny")  # Loads the libraries.
    open("/proc/self/clear_refs", "w").write("5")
    before = size("VmRSS")
    model = from_pretrained(cls, "gs://bucket/model", dtype=sys.argv[1])
    print((size("VmHWM") - before) / sum(parameter.nbytes for parameter in model.parameters()))
"""


def test_peak_memory_is_near_the_size_of_the_model():
    with ServerProcess() as server:
        server.put("bucket", "first", b"")
        options = {"token": "anon", "endpoint_url": server.url}
        save_pretrained(tiny(), "gs://bucket/tiny", storage_options=options)
        large = tiny(n_layer=12, n_embd=768, n_head=12, vocab_size=50257)
        save_pretrained(large, URL, storage_options=options)
        for dtype in ("auto", "bfloat16"):
            assert float(run_script(PEAK, dtype, STORAGE_EMULATOR_HOST=server.url)) < 1.2, dtype
