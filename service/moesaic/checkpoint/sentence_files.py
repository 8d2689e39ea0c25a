"""Reads the files that sentence-transformers saves beside a model, or refuses what we lack."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from moesaic.checkpoint.files import MODULE_FOLDERS, WHOLE_FILE
from moesaic.core.errors import StartupError
from moesaic.core.json_files import read_json_value, read_optional_json
from moesaic.core.schema import validate
from moesaic.models.spec.pooling import DenseActivation, DenseSpec, PoolingMode, PoolingSpec

Parsed = TypeVar("Parsed", bound=BaseModel)

_OLDER_MODES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The modules that may follow each. None stands for the start, and for the end.
_NEXT: dict[str | None, tuple[str | None, ...]] = {
    None: ("Transformer",),
    "Transformer": ("Pooling", "LogitScore", None),
    "Pooling": ("Dense", "Normalize", None),
    "Dense": ("Dense", "Normalize", None),
    "Normalize": (None,),
    "LogitScore": (None,),
}


class _Module(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        package, _, name = self.type.rpartition(".")
        return name if package.startswith("sentence_transformers.") else self.type


class _Modules(BaseModel):
    modules: list[_Module]


class _TemplateOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    add_generation_prompt: bool = False


class _Processing(BaseModel):
    chat_template: _TemplateOptions = _TemplateOptions()


class _ConfigChanges(BaseModel):
    is_causal: Literal[True] = True
    use_bidirectional_attention: Literal[False] = False


class _Transformer(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: _Processing = _Processing()
    config_args: _ConfigChanges = _ConfigChanges()
    config_kwargs: _ConfigChanges = _ConfigChanges()
    query_expansion: None = None


class _Tokenizer(BaseModel):
    model_max_length: float | None = Field(default=None, ge=1)


class _Whole(BaseModel):
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


class _Pooling(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class _Dense(BaseModel):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"
    use_residual: Literal[False] = False


class _LogitScore(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


def module_kinds(folder: Path) -> list[str]:
    return [module.kind for module in _modules(folder)]


def with_sentence_files(spec: PoolingSpec, folder: Path) -> PoolingSpec:
    """Apply the folder's modules, if it lists any, to a spec that has the model's hidden size."""
    if not (modules := list(_in_order(_modules(folder)))):
        return spec
    spec = _with_text_options(spec, folder)
    for module in modules:
        config = f"{module.path}/config.json"
        match module.kind:
            case "Transformer" if module.path:
                raise StartupError(f"modules.json has the model in {module.path}. Move it up.")
            case "Pooling":
                pooling = _read(_Pooling, folder, config, required=True)
                spec = replace(spec, mode=_mode(pooling, config), activates=False)
                spec = replace(spec, pools_prompt=pooling.include_prompt)
            case "Dense":
                spec = _with_dense(spec, _read(_Dense, folder, config, required=True), module.path)
                if not (folder / (weights := spec.dense[-1].file)).is_file():
                    raise StartupError(
                        f"The model lacks {weights}. Pickled weights are never read: "
                        "load it with sentence-transformers, and save it again."
                    )
            case "Normalize":
                spec = replace(spec, activates=True)
            case "LogitScore":
                ids = _read(_LogitScore, folder, config, required=True)
                tokens = [id_ for id_ in (ids.false_token_id, ids.true_token_id) if id_ is not None]
                spec = scoring_by(spec, tokens, contrasts=len(tokens) == 2)
    return spec


def scoring_by(spec: PoolingSpec, tokens: list[int], *, contrasts: bool) -> PoolingSpec:
    """Make it a classifier whose labels' logits are those of these next tokens."""
    size = 1 if contrasts else len(tokens)
    spec = replace(spec, labels=len(tokens), label_tokens=tuple(tokens), contrasts=contrasts)
    return replace(spec, size=size, classifies=True)


def score_activation(folder: Path) -> str | None:
    return _read(_Whole, folder, "config_sentence_transformers.json").activation_fn


def _modules(folder: Path) -> list[_Module]:
    if not (path := folder / "modules.json").exists():
        return []
    return validate(_Modules, {"modules": read_json_value(path)}, path.name).modules


def _in_order(modules: list[_Module]) -> Iterator[_Module]:
    last = None
    for module in modules:
        if module.kind == "Dropout":
            continue
        if module.kind not in _NEXT[last]:
            place = f" after {last}" if module.kind in _NEXT and last else ""
            raise StartupError(
                f"modules.json has the module {module.kind}{place}, which is not supported. "
                "Supported: Transformer, then Pooling, any Dense and Normalize, or LogitScore."
            )
        yield module
        last = module.kind


def _read(schema: type[Parsed], folder: Path, name: str, *, required: bool = False) -> Parsed:
    if required and not (fnmatch(name, f"{MODULE_FOLDERS}/*") and name.count("/") == 1):
        raise StartupError(f"modules.json names {name}. Call a module's folder like 1_Pooling.")
    if required and not (folder / name).is_file():
        raise StartupError(f"modules.json needs {name}, which is not in {folder}.")
    return validate(schema, read_optional_json(folder / name), name)


def _with_text_options(spec: PoolingSpec, folder: Path) -> PoolingSpec:
    texts = _read(_Transformer, folder, "sentence_bert_config.json")
    whole = _read(_Whole, folder, name := "config_sentence_transformers.json")
    if (default := whole.default_prompt_name) and default not in whole.prompts:
        raise StartupError(f"{name}: default_prompt_name is {default!r}, which is not in prompts")
    # Newer releases keep the length only there.
    length = _read(_Tokenizer, folder, "tokenizer_config.json").model_max_length
    return replace(
        spec,
        context=texts.max_seq_length or (int(min(length, 2**31)) if length else None),
        prompts=tuple(whole.prompts.items()),
        default_prompt=whole.prompts[default] if default else "",
        lower_case=texts.do_lower_case,
        uses_template="message" in texts.modality_config,
        opens_reply=texts.processing_kwargs.chat_template.add_generation_prompt,
        dimensions=whole.truncate_dim,
    )


def _mode(keys: _Pooling, file: str) -> PoolingMode:
    older = [mode for key, mode in _OLDER_MODES.items() if (keys.model_extra or {}).get(key)]
    named = keys.pooling_mode or older or "mean"
    if isinstance(named, str):
        return named
    if len(named) > 1:
        raise StartupError(f"{file} joins {' and '.join(named)}. Only one mode is supported.")
    return named[0]


def _with_dense(spec: PoolingSpec, keys: _Dense, path: str) -> PoolingSpec:
    package, _, activation = keys.activation_function.rpartition(".")
    if not package.startswith("torch.") or activation not in get_args(DenseActivation):
        raise StartupError(
            f"{path} has the activation {keys.activation_function}, which is not supported. "
            f"Supported: {', '.join(get_args(DenseActivation))}."
        )
    if keys.in_features != spec.size:
        raise StartupError(f"{path} takes {keys.in_features} values, but gets {spec.size}.")
    layer = DenseSpec(
        file=f"{path}/{WHOLE_FILE}",
        inputs=keys.in_features,
        outputs=keys.out_features,
        bias=keys.bias,
        activation=cast(DenseActivation, activation),
    )
    scores = keys.module_output_name == "scores"
    spec = replace(spec, dense=(*spec.dense, layer), size=layer.outputs)
    return replace(spec, classifies=scores, activates=scores)
