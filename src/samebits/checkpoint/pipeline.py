"""What a model that does not generate makes of a text, as sentence-transformers saves it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

from samebits.checkpoint.config import Config
from samebits.checkpoint.source import MODULES, Source
from samebits.errors import CheckpointError
from samebits.util.validation import Json, brief

Task = Literal["generate", "embed", "score", "classify"]
Squashing = Literal["sigmoid", "softmax"] | None

_OF_THE_TRANSFORMER = "sentence_bert_config.json"
_OF_THE_WHOLE = "config_sentence_transformers.json"
_STAGES = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")
_POOLING_FLAGS = {  # in the order that their results are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_SQUASHINGS: dict[str, Squashing] = {"multi_label_classification": "sigmoid", "regression": None}
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


@dataclass(frozen=True)
class DenseStage:
    file: str
    inputs: int
    outputs: int
    has_bias: bool
    activation: str | None
    has_residual: bool


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """With neither `modes` nor `answers`, the architecture's own classifier makes the vector."""

    # Before the model
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes, by name
    default_prompt: str | None = None
    lowers: bool = False
    max_length: int | None = None
    chat: Json | None = None  # the template's variables, if texts go through it
    has_parts: bool = False  # whether it takes a message's content as a list
    # After it
    modes: Sequence[str] = ()  # of pooling
    pools_prompt: bool = True
    dense: Sequence[DenseStage] = ()
    answers: tuple[int, int | None] | None = None  # the score is one token's logit less the other's
    normalises: bool = False
    dimensions: int | None = None
    labels: Sequence[str] = ()  # none if it embeds
    squashing: Squashing = None  # of the labels' logits

    @property
    def task(self) -> Task:
        return "classify" if self.labels[1:] else "score" if self.labels else "embed"


def read_pipeline(source: Source, config: Config, is_encoder: bool) -> Pipeline | None:
    """None for a model that generates."""
    if is_encoder:  # to take the file for absent would be to guess the pooling
        source.obtain(MODULES)
    stages, kind = _stages(source), str((config.items("architectures", []) or [""])[0])
    classifies = kind.endswith("ForSequenceClassification")
    if not (stages or classifies or is_encoder):
        return None
    whole = _config(source, _OF_THE_WHOLE) if stages else Config({}, _OF_THE_WHOLE)
    pipeline = _before_the_model(source, whole) if stages else Pipeline()
    for name, folder in stages[1:]:
        pipeline = _with_stage(pipeline, source, config, name, folder)
    if not stages[1:] and classifies:
        return _as_classifier(pipeline, _labels(config), config, whole)
    if not stages[1:] and (kind.endswith(_OTHER_HEADS) or not is_encoder):
        raise config.fault(
            "architectures", "only embeddings and labels for whole texts are supported"
        )
    if pipeline.answers or whole.text("model_type", "") == "CrossEncoder":
        count = pipeline.dense[-1].outputs if pipeline.dense else 1
        return _as_classifier(pipeline, [f"LABEL_{i}" for i in range(count)], config, whole)
    return replace(pipeline, modes=pipeline.modes or ["mean"])


def _stages(source: Source) -> list[tuple[str, str]]:
    """Each one's kind and folder."""
    try:
        listed = json.loads(source.read_text(MODULES) or "[]")
        stages = [(each["type"].rpartition(".")[2], str(each["path"])) for each in listed]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise CheckpointError(
            f"{MODULES} of {source.name} must list each stage's type and path"
        ) from None
    for name, folder in stages:
        if name not in _STAGES:
            raise CheckpointError(
                f"{MODULES} of {source.name} has the stage {brief(name)}, which is not supported; "
                f"these are: {', '.join(_STAGES)}"
            )
        if PurePosixPath(folder.replace("\\", "/")).name != folder or folder == "..":
            raise CheckpointError(f"{MODULES} of {source.name} points outside it, to {folder}")
    names = [name for name, _ in stages]
    pooled = ["Pooling", *["Dense"] * names.count("Dense")]
    known: tuple[list[str], ...] = ([], ["LogitScore"], pooled, [*pooled, "Normalize"])
    if stages and (stages[0] != ("Transformer", "") or names[1:] not in known):
        raise CheckpointError(
            f"{MODULES} of {source.name} has {', '.join(names)}. A Transformer must lie in its top "
            "folder, and be followed by LogitScore, or by Pooling, any Dense and perhaps Normalize"
        )
    return stages


def _config(source: Source, filename: str, is_needed: bool = False) -> Config:
    if not source.obtain(filename) and is_needed:
        raise CheckpointError(f"{source.name} lacks {filename}, which {MODULES} implies")
    return Config(source.read_json(filename), filename)


def _before_the_model(source: Source, whole: Config) -> Pipeline:
    own, prompts = _config(source, _OF_THE_TRANSFORMER), whole.section("prompts")
    for key in ("query_length", "document_length", "query_expansion"):
        own.choice(key, [])
    processing, modalities = own.section("processing_kwargs"), own.section("modality_config")
    for key in ("text", "common"):
        processing.choice(key, [{}])
    whole.choice("default_prompt_name", list(prompts.values))
    return Pipeline(
        prompts={name: prompts.text(name, "") for name in prompts.values},
        default_prompt=whole.values.get("default_prompt_name"),
        lowers=own.flag("do_lower_case", False),
        max_length=own.size("max_seq_length") if "max_seq_length" in own else None,
        chat=dict(processing.section("chat_template").values) if "message" in modalities else None,
        has_parts=modalities.section("message").text("format", "flat") == "structured",
        dimensions=whole.size("truncate_dim") if "truncate_dim" in whole else None,
    )


def _with_stage(
    so_far: Pipeline, source: Source, config: Config, name: str, folder: str
) -> Pipeline:
    if name == "Normalize":
        return replace(so_far, normalises=True)
    own = _config(source, f"{folder}/config.json", is_needed=True)
    if name == "Pooling":
        return replace(so_far, modes=_modes(own), pools_prompt=own.flag("include_prompt", True))
    if name == "Dense":
        own.choice("module_input_name", ["sentence_embedding"])
        stage = DenseStage(
            file=f"{folder}/model.safetensors",
            inputs=own.size("in_features"),
            outputs=own.size("out_features"),
            has_bias=own.flag("bias", True),
            activation=_ACTIVATIONS[_function(own, "activation_function", [*_ACTIVATIONS], "Tanh")],
            has_residual=own.flag("use_residual", False),
        )
        return replace(so_far, dense=[*so_far.dense, stage])
    for key in ("true_token_id", "false_token_id"):
        if not 0 <= own.integer(key, 0) < config.integer("vocab_size", 1 << 31):
            raise own.fault(key, "the model has no such token")
    return replace(so_far, answers=(own.integer("true_token_id"), own.values.get("false_token_id")))


def _modes(own: Config) -> list[str]:
    flagged = [
        mode for key, mode in _POOLING_FLAGS.items() if own.flag(f"pooling_mode_{key}", False)
    ]
    given = own.values.get("pooling_mode") or flagged or "mean"
    modes = given if isinstance(given, list) else [given]
    if any(mode not in _POOLING_FLAGS.values() for mode in modes):
        raise own.fault("pooling_mode", f"only {', '.join(_POOLING_FLAGS.values())} are supported")
    return modes


def _function(own: Config, key: str, supported: Sequence[str], default: str) -> str:
    """A class of torch, without its module."""
    if (name := own.text(key, default).rpartition(".")[2]) not in supported:
        raise own.fault(key, f"only {', '.join(supported)} are supported")
    return name


def _labels(config: Config) -> list[str]:
    names = config.section("id2label")
    count = len(names.values) or config.size("num_labels", 2, most=1 << 20)
    labels = [str(names.values.get(str(index), f"LABEL_{index}")) for index in range(count)]
    return labels if len(set(labels)) == count else [f"{n} ({i})" for i, n in enumerate(labels)]


def _as_classifier(so_far: Pipeline, labels: list[str], config: Config, whole: Config) -> Pipeline:
    problem = config.text("problem_type", "")
    if labels[1:]:
        return replace(so_far, labels=labels, squashing=_SQUASHINGS.get(problem, "softmax"))
    name = "Sigmoid"
    for own, key in (  # the last that is given counts
        (config, "sbert_ce_default_activation_function"),
        (config.section("sentence_transformers"), "activation_fn"),
        (whole, "activation_fn"),
    ):
        name = _function(own, key, ["Sigmoid", "Identity"], name)
    return replace(so_far, labels=labels, squashing="sigmoid" if name == "Sigmoid" else None)
