"""A peft adapter, as changes to its base model's tensors. A checkpoint applies each as the loader reads that tensor."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from safetensors.torch import load
from torch import Tensor

from draftwood.spec.errors import UserError, one_line
from draftwood.spec.models.architecture import Architecture
from draftwood.spec.models.peft_merge import merged_by_peft
from draftwood.spec.models.tensor_names import cannot_matter, our_name
from draftwood.spec.utils.files import read_json
from draftwood.spec.utils.sources import ADAPTER_CONFIG

# A module, and which of its tensors this is. Some trainers leave in peft's name for the adapter, `default`.
KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<kind>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|token_adapter\.trainable_tokens_delta"
    r"|modules_to_save|original_module)(?:\.default)?(?:\.(?P<own>.+))?"
)
WRAPPED = re.compile(r"^base_model\.model\.|\.(token_adapter|base_layer)(?=\.|$)")
LORA_KEYS = {
    "read here": "alpha_pattern ensure_weight_tying exclude_modules fan_in_fan_out init_lora_weights layers_pattern "
    "layers_to_transform lora_alpha lora_bias modules_to_save peft_type r rank_pattern target_modules "
    "target_parameters trainable_token_indices use_dora use_rslora",
    "shown by the tensors": "bias",
    "for training, or for finding the base": "auto_mapping base_model_name_or_path eva_config inference_mode "
    "lora_dropout lora_dtype lorap_emb_lr lorap_lr_ratio megatron_core merge_weights qalora_group_size "
    "revision runtime_config task_type",
}
LORA_DEFAULTS = {"r": 8, "lora_alpha": 8}  # peft's; the other keys are off
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # others, such as PiSSA, also change the base
NOTES = re.compile(r"_.*|(unsloth|training)_.*|.*_version|model_(name|type)")  # that trainers add, and peft passes over
SIDE_FILES = ("new_embeddings.safetensors", "new_embeddings.bin", "trainable_params.bin")  # vLLM's, and LongLoRA's
UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "arrow_config", "num_virtual_tokens")


class Base(Protocol):
    name: str
    folder: Path
    architecture: Architecture

    def has(self, name: str) -> bool: ...

    def tensor(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class Lora:
    """It adds `scale * b @ a` to a weight. Where one tensor holds every expert's weight, these do too."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    transposed: bool = False  # the weight is [inputs, outputs], as an embedding is
    magnitude: Tensor | None = None  # DoRA: the length of each output's weights

    def merged(self, weight: Tensor, expert: int | None = None) -> Tensor:
        a, b = (part.float() if expert is None else part[expert].float() for part in (self.a, self.b))
        weight = weight.mT if self.transposed else weight
        if (shape := (*b.shape[:-1], a.shape[-1])) != weight.shape:
            raise ValueError(f"the adapter's update is {list(shape)}, but the base's weight is {list(weight.shape)}")
        merged = (b @ a).mul_(self.scale).add_(weight)
        if self.magnitude is not None:
            merged *= (self.magnitude.float().view(len(merged)) / merged.norm(dim=1))[:, None]
        return merged.mT if self.transposed else merged


@dataclass
class Adapter:
    """Each dict is keyed by our name for a tensor of the base. They apply in this order."""

    replaced: dict[str, Tensor] = field(default_factory=dict)
    token_rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # tokens, and their new rows
    loras: dict[str, Lora] = field(default_factory=dict)
    added: dict[str, Tensor] = field(default_factory=dict)  # to biases
    whole: bool = False  # `replaced` is the whole model, as peft merged it

    @property
    def names(self) -> set[str]:
        return {*self.replaced, *self.token_rows, *self.loras, *self.added}

    def vocab_size(self, base: Architecture) -> int:
        """The size of the tables that it brings, or else the base's, grown to hold any token that it has a row for."""
        brought = [len(self.replaced[name]) for name in base.tables if name in self.replaced]
        return max([*(brought or [base.vocab_size]), *(max(tokens) + 1 for tokens, _ in self.token_rows.values())])

    def updates(self, name: str) -> bool:
        return name in self.token_rows or name in self.loras or name in self.added

    def updated(self, name: str, weight: Tensor, expert: int | None = None) -> Tensor:
        if name in self.token_rows:
            tokens, rows = self.token_rows[name]
            new = [token for token in set(tokens) if token >= len(weight)]
            weight = torch.cat([weight.float(), torch.zeros(len(new), weight.shape[1])])
            weight[tokens] = rows.float().view(len(tokens), weight.shape[1])
        if name in self.loras:
            weight = self.loras[name].merged(weight, expert)
        return weight + self.added[name].view(weight.shape) if name in self.added else weight


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    settings = {key: value for key, value in read_json(folder / ADAPTER_CONFIG).items() if not NOTES.fullmatch(key)}
    if key := next((key for key in UNMERGEABLE if settings.get(key)), None):
        raise UserError(f"the adapter {name} uses {key}, which is not supported")
    if settings.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise UserError(f"the adapter {name} has the task_type {settings['task_type']}, which does not generate text")
    return settings


def read_adapter(folder: Path, name: str, base: Base) -> Adapter:
    """Every tensor of the adapter must have a place in the base, and one at least must change it."""
    settings, architecture = read_settings(folder, name), base.architecture
    try:
        tensors = read_tensors(folder)
        if broken := [key for key, tensor in tensors.items() if not tensor.float().isfinite().all()]:
            raise ValueError(f"{min(broken)} holds numbers that are not finite, as after training that diverged")
        if not is_plain_lora(settings):
            merged = merged_by_peft(base.folder, folder, settings, tensors)
            return Adapter({our_name(key, architecture): tensor for key, tensor in merged.items()}, whole=True)
        adapter = LoraReader(settings, base).read(tensors)
        if strays := [key for key in adapter.names if key not in architecture.tables and not base.has(key)]:
            raise ValueError(f"it changes {min(strays)}, which {base.name} lacks")
        sides = [file for file in SIDE_FILES if (folder / file).exists()]
        if sides and architecture.tables[0] not in adapter.replaced:
            raise ValueError(f"it keeps weights in {sides[0]}, which is not supported")
        if not changes_anything(adapter, base):
            raise ValueError(f"it changes nothing in the text model of {base.name}")
    except Exception as error:  # peft, safetensors and pickle each have their own
        raise UserError(f"cannot load the adapter {name}: {one_line(error)[:300]}") from None
    return adapter


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """They are read, not mapped, so the file may change while they are in use."""
    if (path := folder / "adapter_model.safetensors").exists():
        return load(path.read_bytes())
    if (path := folder / "adapter_model.bin").exists():
        return torch.load(path, "cpu", weights_only=True)
    raise ValueError("it has no adapter_model.safetensors or adapter_model.bin")


def is_plain_lora(settings: dict[str, Any]) -> bool:
    known = " ".join(LORA_KEYS.values()).split()
    plain = settings.get("peft_type") == "LORA" and settings.get("init_lora_weights", True) in PLAIN_STARTS
    return plain and not any(value for key, value in settings.items() if key not in known)


def changes_anything(adapter: Adapter, base: Base) -> bool:
    if adapter.token_rows or any(tensor.any() for tensor in adapter.added.values()):
        return True
    if any(
        lora.magnitude is not None or (lora.scale and lora.a.any() and lora.b.any()) for lora in adapter.loras.values()
    ):
        return True
    return any(
        not base.has(key) or not base.tensor(key).float().equal(t.float()) for key, t in adapter.replaced.items()
    )


class LoraReader:
    """It finds the base's tensor for each key of a LoRA, whichever of transformers' classes that was trained on."""

    def __init__(self, settings: dict[str, Any], base: Base) -> None:
        keys = LORA_KEYS["read here"].split()
        self.settings = {key: settings[key] for key in keys if settings.get(key) is not None}
        self.config = SimpleNamespace(**dict.fromkeys(keys) | LORA_DEFAULTS | self.settings)
        self.base, self.adapter = base, Adapter()
        self.tables = base.architecture.tables
        self.copied: set[str] = set()  # of `modules_to_save`, which share their weights with no other module

    def our_name(self, key: str) -> str:
        return our_name(WRAPPED.sub("", key), self.base.architecture)

    def read(self, tensors: dict[str, Tensor]) -> Adapter:
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            match = KEY.fullmatch(key)
            name = self.our_name(f"{match['module']}.{match['own'] or 'weight'}" if match else key)
            if cannot_matter(name, self.base.architecture) or (match and match["kind"] == "original_module"):
                continue
            if not match or match["kind"] == "modules_to_save":
                self.adapter.replaced[name] = tensor
                module = WRAPPED.sub("", match["module"] if match else key.rpartition(".")[0])
                if module.endswith(tuple(self.config.modules_to_save or ())):
                    self.copied.add(name)
            elif match["kind"].startswith("token_adapter"):
                self.adapter.token_rows[name] = self.tokens_of(match["module"]), tensor
            else:
                part = match["kind"] + ("" if match["own"] in (None, "weight") else f".{match['own']}")
                modules[match["module"]][part] = tensor
        for module, parts in modules.items():
            self.add_lora(module, parts, outer=f"{module}.base_layer" in modules)
        if self.base.architecture.tied:
            self.share_tables()
        for table in set(self.tables) - self.adapter.replaced.keys():
            if (module := table.removesuffix(".weight")).endswith(tuple(self.config.modules_to_save or ())):
                raise ValueError(f"its modules_to_save names {module}, but it has no weights for that")
        return self.adapter

    def tokens_of(self, module: str) -> list[int]:
        tokens = self.config.trainable_token_indices
        if isinstance(tokens, dict):
            tokens = next((own for end, own in tokens.items() if module.endswith(end)), None)
        if not tokens:
            raise ValueError(f"it has new rows for {module}, but no trainable_token_indices")
        return tokens

    def add_lora(self, wrapped: str, parts: dict[str, Tensor], outer: bool) -> None:
        config, module, table = self.config, WRAPPED.sub("", wrapped), "lora_embedding_A" in parts
        expected = {f"lora_{'embedding_' * table}{side}" for side in "AB"}
        expected |= {"lora_magnitude_vector"} if config.use_dora else set()
        expected |= {"lora_B.bias"} if config.lora_bias else set()
        if odd := expected ^ parts.keys():
            raise ValueError(f"its config and its tensors disagree on {module}.{min(odd)}")
        a, b = (parts[f"lora_{'embedding_' * table}{side}"] for side in "AB")
        if module.endswith(".experts"):
            return self.add_experts(wrapped, a, b, outer)
        name, parameter = self.our_name(f"{module}.weight"), self.targets_parameter(f"{module}.weight")
        implied = config.target_modules == "all-linear" or (config.ensure_weight_tying and name in self.tables)
        if not (parameter or implied or self.targets_module(module)):
            raise ValueError(f"it has weights for {module}, which its target_modules leave out")
        rank, scale = self.rank_and_scale(f"{module}.weight" if parameter else module)
        if (len(a), b.shape[-1]) != (rank, rank):
            raise ValueError(f"its config gives {module} the rank {rank}, but its tensors have the rank {len(a)}")
        transposed = table or name in self.base.architecture.transposed
        self.adapter.loras[name] = Lora(a, b, scale, transposed, parts.get("lora_magnitude_vector"))
        if config.lora_bias:
            self.adapter.added[self.our_name(f"{module}.bias")] = parts["lora_B.bias"].float() * scale

    def add_experts(self, wrapped: str, a: Tensor, b: Tensor, outer: bool) -> None:
        """peft wraps the experts once for each of their tensors, and the wrapper of `gate_up_proj` is the inner one."""
        module = WRAPPED.sub("", wrapped)
        own = "gate_up_proj" if not outer and self.targets_parameter(f"{module}.gate_up_proj") else "down_proj"
        (rank, scale), name = self.rank_and_scale(f"{module}.{own}"), self.our_name(f"{module}.{own}")
        lora = Lora(a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1), scale)
        if self.base.has(name):
            self.adapter.loras[name] = lora
            return
        names = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)  # the base has a module for each expert
        for expert, (own_a, both) in enumerate(zip(lora.a, lora.b, strict=True)):
            for part, own_b in zip(names, both.chunk(len(names)), strict=True):
                self.adapter.loras[self.our_name(f"{module}.{expert}.{part}.weight")] = replace(lora, a=own_a, b=own_b)

    def targets_module(self, module: str) -> bool:
        """Importing peft takes seconds and over 100 MB, so it decides only what `target_modules` alone does not."""
        config, targets = self.config, self.config.target_modules or ()
        narrowed = config.exclude_modules or config.layers_to_transform is not None or config.modules_to_save
        ends = () if isinstance(targets, str) else tuple(f".{target}" for target in targets)
        if not narrowed and (
            re.fullmatch(targets, module) if isinstance(targets, str) else f".{module}".endswith(ends)
        ):
            return True
        from peft import LoraConfig
        from peft.tuners.tuners_utils import check_target_module_exists

        return bool(check_target_module_exists(LoraConfig(**self.settings), module))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.config.target_parameters or ())

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        def setting(patterns: dict[str, Any] | None, default: Any) -> Any:
            found = (own for end, own in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({end})", name))
            return next(found, default)

        config = self.config
        rank, alpha = setting(config.rank_pattern, config.r), setting(config.alpha_pattern, config.lora_alpha)
        return rank, alpha / (rank**0.5 if config.use_rslora else rank)

    def share_tables(self) -> None:
        """In a tied base, new weights or token rows for one table are the other's too. A LoRA is its own module's."""
        adapter, tying = self.adapter, self.config.ensure_weight_tying
        for one, other in (self.tables, self.tables[::-1]):
            if one in adapter.replaced and (tying or one not in self.copied):
                adapter.replaced.setdefault(other, adapter.replaced[one])
        if rows := adapter.token_rows.get(self.tables[0]):
            adapter.token_rows.setdefault(self.tables[1], rows)
