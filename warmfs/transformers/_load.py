"""`from_pretrained`: small files go through a temporary folder, and weights through memory."""

import copy
import json
import os
import posixpath
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from warmfs import checkpoint
from warmfs.checkpoint._arguments import Options
from warmfs.checkpoint._errors import brief, describe
from warmfs.checkpoint._folders import usual_names
from warmfs.checkpoint._group import Ranks, joining
from warmfs.front._entry import canonical_scheme
from warmfs.transformers._folder import SmallFiles

_ADAPTER_CONFIG = "adapter_config.json"
# Arguments of a model's `from_pretrained` that a config would take for values of its own.
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "generation_config")
# Arguments that need real files, each with the default value that does not.
_NEED_A_REAL_FOLDER = {"gguf_file": None, "weights_only": True, "target_lang": None}


def from_pretrained(
    cls: Any,
    url: str | os.PathLike[str],
    *,
    group: Any = None,
    storage_options: Options = None,
    **kwargs: Any,
) -> Any:
    """As `cls.from_pretrained(url, **kwargs)`, for any URL.

    `cls` is an Auto or concrete class of a model, a tokenizer, a processor or a config. A model's
    weights never touch the disk. With `group`, a torch.distributed process group whose ranks all
    make this call, they are downloaded once. Code in the folder runs only with
    `trust_remote_code=True`, and nobody is prompted.
    """
    with joining(group) as ranks:
        if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
            raise TypeError(f"expected a class such as transformers.AutoModel, not {brief(cls)}")
        return _load(cls, os.fspath(url), ranks, storage_options, kwargs)


def _load(cls: Any, url: str, ranks: Ranks | None, options: Options, kwargs: dict[str, Any]) -> Any:
    import transformers

    if subfolder := kwargs.pop("subfolder", None):
        url = posixpath.join(url, subfolder)
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    if _is_auto_model(cls) or issubclass(cls, transformers.PreTrainedModel):
        with _small_files(url, options) as files:
            model = _ModelLoad(cls, url, files, ranks, options, kwargs).run()
        files.remove()
        return model
    return _load_without_weights(cls, url, options, kwargs)


@contextmanager
def _small_files(url: str, options: Options) -> Iterator[SmallFiles]:
    """The copy is removed after an error."""
    files = SmallFiles(url, options)
    try:
        yield files
    except BaseException as error:
        files.remove()
        if files.path in str(error):
            error.add_note(f"{files.path!r} was a copy of the small files in {url!r}.")
        raise


def options_for(other: str, url: str, options: Options) -> Options:
    """The storage options of `url`, if `other` is in the same kind of store, or else None.

    They may hold credentials, which must not go to another kind.
    """
    stores = {canonical_scheme(each.partition("://")[0]) for each in (other, url) if "://" in each}
    return options if len(stores) == 1 and "://" in url else None


def _is_auto_model(cls: Any) -> bool:
    return hasattr(cls, "from_config") and hasattr(cls, "register")


def _load_without_weights(cls: Any, url: str, options: Options, kwargs: dict[str, Any]) -> Any:
    from transformers import AutoConfig, GenerationConfig, PretrainedConfig

    if cls.__module__.partition(".")[0] in ("diffusers", "peft") or hasattr(cls, "load_state_dict"):
        raise TypeError(f"{cls.__name__} is not of transformers: give it a warmfs.local_path(url)")
    is_config = issubclass(cls, AutoConfig | PretrainedConfig | GenerationConfig)
    if is_config and cls is not AutoConfig:  # Only that one runs code, and knows the argument.
        del kwargs["trust_remote_code"]
    if os.path.exists(url):
        return cls.from_pretrained(url, **kwargs)
    folder, name = posixpath.split(url) if is_config and url.endswith(".json") else (url, "")
    with _small_files(folder, options) as files:
        if is_config:
            files.fetch_for_config(name)
        else:
            files.fetch_for_others()
        path = os.path.join(files.path, name) if name else files.path
        result = cls.from_pretrained(path, **kwargs)
    files.keep_until_exit()
    if not kwargs.get("trust_remote_code"):  # Remote code may look for more files under that name.
        _rename(_first(result), path, url)
        _rename(getattr(result, "tokenizer", None), path, url)
    return result


def _rename(loaded: Any, copy: str, url: str) -> None:
    if getattr(loaded, "name_or_path", None) == copy:
        loaded.name_or_path = url


class _ModelLoad:
    """One call for a model. `kwargs` loses each argument that is dealt with here."""

    def __init__(
        self,
        cls: Any,
        url: str,
        files: SmallFiles,
        ranks: Ranks | None,
        options: Options,
        kwargs: dict[str, Any],
    ) -> None:
        for name, default in _NEED_A_REAL_FOLDER.items():
            if kwargs.get(name, default) is not default:
                raise ValueError(f"{name} needs real files: use warmfs.local_path(url)")
        self._cls, self._url, self._files = cls, url, files
        self._ranks, self._options, self._kwargs = ranks, options, kwargs
        self._given = dict(kwargs)

    def run(self) -> Any:
        files, kwargs = self._files, self._kwargs
        files.fetch_for_model()
        if _ADAPTER_CONFIG not in files.names:
            return self._load_model()
        adapter = {"adapter_name": kwargs.pop("adapter_name", "default")}
        adapter["adapter_kwargs"] = kwargs.pop("adapter_kwargs", None)
        if "config.json" in files.names:
            result = self._load_model()
        else:
            saved = json.loads(Path(files.path, _ADAPTER_CONFIG).read_bytes())
            if "://" in (base := saved["base_model_name_or_path"]):
                options = options_for(base, self._url, self._options)
                result = _load(self._cls, base, self._ranks, options, kwargs)
            else:
                result = self._cls.from_pretrained(base, **kwargs)
        _first(result).load_adapter(files.path, **adapter)
        return result

    def _load_model(self) -> Any:
        from warmfs.transformers._weights import Weights

        kwargs = self._kwargs
        config = self._config()
        stored = checkpoint.open(
            self._weights_url(config), framework="torch", storage_options=self._options
        )
        moved = kwargs.get("device_map") not in (None, "cpu")
        with closing(Weights(stored, self._dtype(config), moved, self._ranks)) as weights:
            weights.start()
            cls, config = self._class_and_config(config)
            if cls.can_generate() and kwargs.get("generation_config") is None:
                kwargs["generation_config"] = self._generation_config(cls, config)
            try:
                result = cls.from_pretrained(
                    None, config=config, state_dict=weights.state_dict(), **kwargs
                )
            except Exception:
                weights.raise_error()
                raise
            weights.finish()
        model = _first(result)
        model.name_or_path = model.config.name_or_path = self._url
        path = self._files.path
        if kwargs["trust_remote_code"] and Path(path, "custom_generate/generate.py").exists():
            generate = model.load_custom_generate(path, trust_remote_code=True)
            model.generate = partial(generate, model=model)
        return result

    def _config(self) -> Any:
        """Leaves in the arguments what is for the model, and not for the config."""
        import transformers

        kwargs = self._kwargs
        given, trusted = kwargs.pop("config", None), kwargs.pop("trust_remote_code")
        if isinstance(given, str) and "://" in given:
            options = options_for(given, self._url, self._options)
            given = _load(
                transformers.AutoConfig, given, None, options, {"trust_remote_code": trusted}
            )
        if isinstance(given, transformers.PretrainedConfig):
            config = copy.deepcopy(given)
        else:
            if given is None and "config.json" not in self._files.names:
                raise FileNotFoundError(describe(self._url, "it has no config.json"))
            is_auto = _is_auto_model(self._cls)
            kept = {name: kwargs.pop(name) for name in _NOT_FOR_THE_CONFIG if name in kwargs}
            reader = transformers.AutoConfig if is_auto else self._cls.config_class
            more = {"trust_remote_code": trusted} if is_auto else {}
            config, unused = reader.from_pretrained(
                given or self._files.path, return_unused_kwargs=True, **more, **kwargs
            )
            kwargs.clear()
            kwargs.update(unused, **kept)
        kwargs["trust_remote_code"] = trusted
        return config

    def _weights_url(self, config: Any) -> str:
        variant = self._kwargs.pop("variant", None)
        safetensors = self._kwargs.pop("use_safetensors", None)
        names = [
            name
            for name in usual_names(variant)
            if name.startswith(("model.", "pytorch_model."))
            and safetensors in (None, "safetensors" in name)
        ]
        if more := set(getattr(type(config), "extra_files", ())).intersection(self._files.names):
            raise ValueError(f"{brief(min(more))} needs a real folder: use warmfs.local_path(url)")
        if named := getattr(config, "transformers_weights", None):
            names = [named]
        for name in names:
            if name in self._files.names:
                return posixpath.join(self._url, name)
        problem = f"it has none of {brief(names)}, but {brief(sorted(self._files.names))}"
        raise FileNotFoundError(describe(self._url, problem))

    def _class_and_config(self, config: Any) -> tuple[Any, Any]:
        """An Auto class takes no state dict, so an empty model shows which class it stands for."""
        import torch

        if not _is_auto_model(self._cls):
            return self._cls, config
        located = copy.deepcopy(config)
        located.name_or_path = self._files.path  # Where remote code is looked for.
        with torch.device("meta"):
            empty = self._cls.from_config(
                located, trust_remote_code=self._kwargs["trust_remote_code"]
            )
        if type(empty.config) is type(config):
            return type(empty), config
        text = config.get_text_config()  # It is the language model within a larger one.
        if quantization := getattr(config, "quantization_config", None):
            text.quantization_config = quantization
        return type(empty), text

    def _dtype(self, config: Any) -> Any:
        import torch

        dtype = self._kwargs.get("dtype") or self._kwargs.get("torch_dtype") or "auto"
        dtype = getattr(config, "dtype", None) if dtype == "auto" else dtype
        dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        return dtype if isinstance(dtype, torch.dtype) else None

    def _generation_config(self, cls: Any, config: Any) -> Any:
        """The one that transformers would give a model that it loads from a folder."""
        from transformers import GenerationConfig

        kind = getattr(cls, "generation_config_class", GenerationConfig)
        path, names, known = self._files.path, self._files.names, kind().to_dict()
        # An Auto class passes on only what the config has not taken.
        given = self._kwargs if _is_auto_model(self._cls) else self._given
        overrides = {name: value for name, value in given.items() if name in known}
        if "generation_config.json" in names:
            return kind.from_pretrained(path, **overrides)
        # Older models keep these settings in their config.
        saved = json.loads(Path(path, "config.json").read_bytes()) if "config.json" in names else {}
        settings = {name: value for name, value in saved.items() if name in known}
        result = kind.from_model_config(config)
        result.update(**settings | overrides)
        return result


def _first(result: Any) -> Any:
    """With `output_loading_info` or `return_unused_kwargs`, transformers returns a pair."""
    return result[0] if isinstance(result, tuple) else result
