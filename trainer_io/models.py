"""Load a Hugging Face model with its config and tokenizer, and export it as an ordinary folder."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from common import Flags, Json, evaluating, fail, or_fail, require, say
from trainer_io import disk

WHAT_TO_NAME = "give a name on the hub, or a complete model folder, such as the `final` of an earlier run"


class Source:
    """The model that a run starts from. It keeps what an export gives back: tokenizer files and dropout rates."""

    def __init__(self, cfg: Flags, flag_name: str = "--model_name_or_path", cure: str = WHAT_TO_NAME) -> None:
        self.cfg, self.name, self.overrides = cfg, cfg.model_name_or_path, _parse_overrides(cfg.config_overrides)
        self.label, self.cure = f"{flag_name} {self.name}", cure  # for messages
        self.tokenizer: Any = None
        self.tokenizer_files: dict[str, bytes] = {}  # saved anew, a tokenizer no longer loads in older libraries
        self.generation_config: Any = None
        disk.require_complete(self.name)
        with self.loading():
            self.config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            if self.overrides:
                self.config = _overridden(self.config, self.name, self.overrides, cfg.keep_layer_types)
        problem = f"{self.label}: a {self.config.model_type} has no vocabulary, or keeps it in a text_config"
        require(hasattr(self.config, "vocab_size"), f"{problem}; save its text model alone, and give that")
        settings = self.config.to_dict()
        rates = [name for name in settings if re.search("dropout|pdrop", name) and type(settings[name]) in (int, float)]
        kept = (*rates, "use_cache", "pad_token_id", "output_router_logits")  # a trainer may change these for its run
        self.own_settings = {name: settings[name] for name in kept if name in settings}
        if "output_router_logits" in settings:  # whoever needs them asks for them, and `generate` cannot take them
            self.config.output_router_logits = False
        if cfg.dropout is not None:
            self.config.update(dict.fromkeys(rates, cfg.dropout))

    def loading(self) -> Any:
        """The hub, the config and the weights each fail in their own way."""
        # A folder hides that name on the hub.
        kind = "is a folder here, and" if Path(self.name).is_dir() else "is no folder here, and as a name on the hub"
        problem = f"{self.label} {kind} does not load"
        if self.overrides:
            return or_fail(Exception, f"{problem} with these --config_overrides", "another shape needs --from_scratch")
        return or_fail(Exception, problem, self.cure)

    def load_tokenizer(self) -> Any:
        with self.loading():
            tokenizer = self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            folder = Path(transformers.utils.cached_file(self.name, "config.json")).parent
            names = ["tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "*.model"]
            names += tokenizer.vocab_files_names.values()
            self.tokenizer_files = {path.name: path.read_bytes() for name in names for path in folder.glob(name)}
        # For a folder with no tokenizer files, transformers makes up a tokenizer of special tokens alone.
        require(len(tokenizer) > len(tokenizer.all_special_ids) + 1, f"{self.label} holds no tokenizer")
        fits = all(index in tokenizer.added_tokens_decoder for index in range(self.config.vocab_size, len(tokenizer)))
        cure = "run/vocabulary.py makes a model folder whose tokenizer fits a small vocabulary"
        require(fits, f"the tokenizer's {len(tokenizer)} ids exceed the model's vocab_size; {cure}")
        _take_special_tokens(self.config, tokenizer)
        return tokenizer

    def require_embedded(self, ids: list[int]) -> None:
        """A tokenizer may have added tokens that the model lacks, as long as no text holds them."""
        if max(ids, default=0) >= self.config.vocab_size:
            fail(f"the data holds {self.tokenizer.convert_ids_to_tokens(max(ids))!r}, which the model lacks; remove it")

    def load_model(self, auto_class: Any, dtype: torch.dtype = torch.float32, empty: bool = False) -> Any:
        """A model in `dtype`, whatever precision its files hold. An `empty` one is on the meta device."""
        torch.manual_seed(self.cfg.seed)
        if has_own_code := vars(self.config).pop("auto_map", None):
            say("notice: the model's auto_map names code of its own; the stock class is used and exported")
        with self.loading(), torch.device("meta") if empty else nullcontext():
            if self.cfg.from_scratch or empty:
                model = auto_class.from_config(self.config, dtype=dtype)
            else:
                model = self._pretrained(auto_class, dtype, has_own_code)
            if self.cfg.gradient_checkpointing:  # the method was renamed
                enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
                enable({"use_reentrant": False})
        for parameter in model.parameters():  # converted files hold transposed views, which fused optimisers misread
            parameter.data = parameter.data.contiguous()
        for module in model.modules():
            if isinstance(getattr(module, "act", None), transformers.activations.NewGELUActivation):
                module.act = nn.GELU("tanh")  # the same function in one kernel, not eight
        if self.tokenizer is not None:
            self._train_padding_row(model.get_input_embeddings())
        if model.can_generate():  # the source's ways of sampling go into the export, and are not used here
            own = self.generation_config = model.generation_config
            _take_special_tokens(own, self.tokenizer)
            ids = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
            model.generation_config = transformers.GenerationConfig(**{name: getattr(own, name) for name in ids})
        return model.train()

    def _train_padding_row(self, embedding: Any) -> None:
        """The embedding of padding starts at zero and never learns. That is wrong where texts hold that token too."""
        row = getattr(embedding, "padding_idx", None)
        if row is not None and (row != self.tokenizer.pad_token_id or row == end_id(self.tokenizer)):
            embedding.padding_idx = None
            if self.cfg.from_scratch:
                nn.init.normal_(embedding.weight[row], std=0.02)

    def _pretrained(self, auto_class: Any, dtype: torch.dtype, has_own_code: bool) -> Any:
        is_new_run = not self.cfg.is_resuming  # a checkpoint brings all weights, whatever the source lacks
        has_adapter = is_new_run and transformers.utils.find_adapter_config_file(self.name)
        require(not has_adapter, f"{self.name} holds an adapter; merge it first, with merge_and_unload")
        # By default, transformers would fetch kernels from the hub once the model is on a GPU.
        options = {"config": self.config, "dtype": dtype, "use_kernels": False, "output_loading_info": True}
        model, report = auto_class.from_pretrained(self.name, **options)
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            is_foreign = has_own_code or len(missing) > len(model.state_dict()) / 2
            if is_foreign and is_new_run and not self.overrides:
                fail(f"{self.name} is no stock {type(model).__name__}: it lacks {missing[:2]}")
            say(f"notice: {len(missing)} weights are not in the model's files and start at random: {missing[:3]}")
        if unused := sorted(report["unexpected_keys"]):
            say(f"notice: this task has no use for {len(unused)} saved weights, such as {unused[:3]}, and drops them")
        return model

    @contextmanager
    def trial(self, model: Any) -> Iterator[None]:
        """Around one pass at the longest length: refuse now a model that cannot run, or that ignores an override."""
        for name, value in self.overrides.items():
            actual = getattr(model.config, name, value)
            if name == "tie_word_embeddings" and (head := model.get_output_embeddings()):
                actual = head.weight is model.get_input_embeddings().weight
            problem = f"--config_overrides: {name} is {actual} in this run, not {value}; leave it out"
            require(actual == value or self.cfg.is_resuming, problem)
        problem = f"{self.label}, a {type(model).__name__}, does not run with these settings"
        with or_fail(Exception, problem), evaluating(model), torch.compiler.set_stance("force_eager"):
            yield

    def export(self, model: Any, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
        model.save_pretrained(folder, state_dict=weights)
        disk.update_json(folder / "config.json", self.own_settings)
        if self.generation_config:  # its save_pretrained would refuse a temperature without do_sample
            self.generation_config.to_json_file(folder / "generation_config.json")
        for name, content in self.tokenizer_files.items():
            (folder / name).write_bytes(content)


def lacks_weights(name: str) -> bool:
    """Weights in a format that does not load count too: they are to be refused, and not replaced by random ones."""
    weights = r"\.(safetensors|pth?|ckpt|h5|msgpack|gguf|onnx)|model.*\.bin"
    return Path(name).is_dir() and not any(re.search(weights, file.name) for file in Path(name).iterdir())


def _take_special_tokens(config: Any, tokenizer: Any) -> None:
    """The tokenizer says which tokens open and end a text. Where it names none, any special token of its will do."""
    for name, own in (("bos_token_id", tokenizer.bos_token_id), ("eos_token_id", end_id(tokenizer))):
        stated = getattr(config, name, None)
        agreeing = tokenizer.added_tokens_decoder.keys() if own is None else {own}
        if not agreeing & set(stated if isinstance(stated, list) else [stated]):
            setattr(config, name, own)


def opening_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text, such as Llama's <s>. GPT-2's puts nothing."""
    encoded = tokenizer("a b", return_special_tokens_mask=True)
    return encoded.input_ids[: [*encoded.special_tokens_mask, 0].index(0)]


def end_id(tokenizer: Any) -> int | None:
    """Chinese GPT-2s have BERT's tokenizer, and end a document with its [SEP]."""
    return tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id


def unknown_id(tokenizer: Any) -> int | None:
    """GPT-2's tokenizer can spell anything, and only for form's sake calls its end-of-text token the unknown one."""
    return None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id


def tokenizer_key(tokenizer: Any) -> tuple[str, Json]:
    """For a cache: all that decides the ids."""
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr(sorted(tokenizer.get_vocab().items()))
    return rules, tokenizer.special_tokens_map


def _parse_overrides(text: str) -> Json:
    overrides: Json = {}
    for name, _, value in (item.strip().partition("=") for item in text.split(",") if item):
        require(value and name not in overrides, f"--config_overrides: give {name!r} once, as {name}=VALUE")
        overrides[name] = value
        with suppress(ValueError):
            overrides[name] = json.loads(value.lower())
    return overrides


def _overridden(config: Any, name: str, overrides: Json, keep_layer_types: bool) -> Any:
    """A config.json also holds settings that were derived from others, and those would outvote an override.

    So build the config from its declared settings alone, before and after, and carry over the difference.
    """
    kind, stored = type(config), config.get_config_dict(name)[0]
    declared = {
        key: stored[key] for key in inspect.signature(kind).parameters if key in stored and key != "layer_types"
    }
    changes: Json = {}
    for path, value in overrides.items():
        *parents, key = f"rope_parameters.{path}".split(".") if path == "rope_theta" else path.split(".")
        old, new = config.to_dict(), changes
        for parent in parents:
            old = old.get(parent) or {}
            new.setdefault(parent, old)
            new = new[parent]
        is_setting = key in old if parents else hasattr(kind(**declared), key)
        require(is_setting, f"--config_overrides: {path!r} is no setting of this model")
        new[key] = value
    before, after = kind(**declared).to_dict(), kind(**declared | changes).to_dict()
    settings = stored | {key: value for key, value in after.items() if value != before.get(key)}
    if keep_layer_types and stored.get("layer_types", before.get("layer_types")) != before.get("layer_types"):
        depth = len(after["layer_types"])  # the pattern is the config's own, and not its family's
        settings["layer_types"] = (stored["layer_types"] * depth)[:depth]
    return kind.from_dict(settings | changes)
