"""Other engines' arguments that are not ours: which ask for nothing, and what to say of the rest.

Python, the command line and HTTP all read these tables.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from samebits.util.validation import brief, refuse_all, unknown_name


@dataclass(frozen=True, init=False)
class IdleOnly:
    """None and the `idle` values ask for nothing, and are accepted. Any other gets the advice."""

    idle: tuple[object, ...]
    advice: str

    def __init__(self, *idle: object, advice: str = "") -> None:
        vars(self).update(idle=idle, advice=advice)


@dataclass(frozen=True)
class Ignored:
    """No value could change an answer. On a command line, a switch has no value after it."""

    is_switch: bool = False


Table = Mapping[str, IdleOnly | Ignored | str]
"""A string is the advice for a name that is refused with any value but None."""


def _each(names: str, rule: IdleOnly | Ignored | str) -> dict[str, IdleOnly | Ignored | str]:
    return dict.fromkeys(names.split(), rule)


_MOST_NAMED = 100  # a body may hold millions of names, and each costs a search for the nearest
_NO_BEAMS = "there is no beam search; use n to sample several answers"
_NO_CODE = "no code runs inside the sampler; use logit_bias, bad_words or structured_outputs"
_OTHER_SAMPLER = "sample with temperature, top_p, top_k and min_p"
_ITS_OWN_TASK = "a checkpoint's own files say whether it generates, embeds or classifies, and how"
_BACKENDS = ("auto", "xgrammar", "guidance", "outlines", "lm-format-enforcer")
_ONLY_A_BACKEND = IdleOnly(
    {},
    *_BACKENDS,
    *({"backend": name} for name in _BACKENDS),
    advice="set options such as disable_any_whitespace in each request's structured_outputs",
)

POOLING: Table = {
    "batch_size": Ignored(),
    "lora_request": "only a model that generates takes adapters. Merge this one into its base",
    "normalize_embeddings": "use normalize",
    "truncate_dim": "use dimensions",
    "prompt": "use prefix",
    "show_progress_bar": "use use_tqdm",
}

ENGINE: Table = {
    **_each(
        """trust_remote_code enforce_eager disable_log_stats disable_custom_all_reduce
        enable_chunked_prefill disable_async_output_proc async_scheduling use_v2_block_manager
        disable_cascade_attn disable_mm_preprocessor_cache use_tqdm_on_load enable_sleep_mode
        disable_log_requests enable_log_requests enable_expert_parallel skip_mm_profiling
        enable_lora fully_sharded_loras""",
        Ignored(is_switch=True),
    ),
    **_each(
        """swap_space block_size max_logprobs
        num_gpu_blocks_override max_seq_len_to_capture max_context_len_to_capture compilation_config
        cuda_graph_sizes cudagraph_capture_sizes optimization_level attention_backend
        distributed_executor_backend max_parallel_loading_workers num_scheduler_steps
        scheduling_policy preemption_mode max_num_partial_prefills long_prefill_token_threshold
        prefix_caching_hash_algo speculative_config speculative_model num_speculative_tokens
        ngram_prompt_lookup_max reasoning_parser
        mm_processor_cache_gb mm_processor_cache_type mm_encoder_tp_mode
        tokenizer_pool_size safetensors_load_strategy max_lora_rank max_cpu_loras""",
        Ignored(),
    ),
    **_each(
        "tensor_parallel_size pipeline_parallel_size",
        IdleOnly(1, advice="use device, which takes a list of GPUs to spread layers over"),
    ),
    **_each("guided_decoding_backend structured_outputs_config", _ONLY_A_BACKEND),
    "data_parallel_size": IdleOnly(1, advice="run an engine for each GPU, or a batch job on Ray"),
    "cpu_offload_gb": IdleOnly(
        0, advice="the weights stay on one kind of device; use quantization"
    ),
    "kv_cache_dtype": IdleOnly("auto", advice="the cache's format follows dtype"),
    "tokenizer_mode": IdleOnly("auto", "hf", advice="the tokenizer is always tokenizer.json"),
    "load_format": IdleOnly(
        "auto", "safetensors", "gguf", "bitsandbytes", advice="weights are safetensors or GGUF"
    ),
    "generation_config": IdleOnly(
        "auto", advice="the checkpoint's defaults always apply; override them in each request"
    ),
    "override_generation_config": IdleOnly({}, advice="set sampling in each request"),
    **_each(
        "task runner convert",
        IdleOnly(
            "auto",
            "none",
            "generate",
            "pooling",
            "embed",
            "score",
            "classify",
            advice=_ITS_OWN_TASK,
        ),
    ),
    **_each("pooler_config override_pooler_config", IdleOnly({}, advice=_ITS_OWN_TASK)),
    "config_format": IdleOnly("auto", "hf", advice="the config is always config.json"),
    "model_impl": IdleOnly("auto", "vllm", advice="only samebits' own models run"),
    **_each(
        "hf_overrides rope_scaling rope_theta",
        IdleOnly({}, advice="edit config.json in a copy of the model's folder"),
    ),
    **_each("skip_tokenizer_init disable_sliding_window enable_prompt_embeds", IdleOnly(False)),
    "tokenizer_revision": IdleOnly(
        "main", advice="download that revision, and pass it as tokenizer"
    ),
    "code_revision": Ignored(),
    "logits_processors": IdleOnly([], advice=_NO_CODE),
    **_each("hf_token token", "log in with `hf auth login`, or set HF_TOKEN"),
    "torch_dtype": "use dtype",
    "device_map": "use device",
}

SERVER: Table = {
    **_each(
        """enable_auto_tool_choice enable_reasoning disable_uvicorn_access_log disable_fastapi_docs
        disable_frontend_multiprocessing enable_prompt_tokens_details""",
        Ignored(is_switch=True),
    ),
    **_each("tool_call_parser uvicorn_log_level max_log_len api_server_count", Ignored()),
    "chat_template_content_format": IdleOnly(
        "auto", advice="the template shows which form it takes"
    ),
    "response_role": IdleOnly("assistant"),
    "allowed_origins": "use --allow-origin, once for each",
    "allowed_local_media_path": "use --allow-image-dir",
    "allowed_media_domains": "use --allow-image-host, once for each",
    **_each("ssl_keyfile ssl_certfile ssl_ca_certs root_path", "put a reverse proxy in front"),
    "config": "give the file's settings as flags",
}

SAMPLING: Table = {
    **_each("detokenize spaces_between_special_tokens", Ignored()),
    "best_of": IdleOnly(1, advice="use n and compare the choices' log-probabilities"),
    **_each("use_beam_search early_stopping", IdleOnly(False, advice=_NO_BEAMS)),
    **_each("num_beams length_penalty", IdleOnly(1, advice=_NO_BEAMS)),
    "logits_processors": IdleOnly([], advice=_NO_CODE),
    **_each("extra_args vllm_xargs", IdleOnly({})),
    "output_kind": IdleOnly(
        advice="AsyncLLM.generate gives the text so far, and LLM.stream pieces"
    ),
    "do_sample": "use temperature=0 for greedy decoding, or a temperature above 0 to sample",
    **_each("max_new_tokens max_completion_tokens", "use max_tokens"),
    "max_length": "use max_tokens, which counts generated tokens only",
    "min_new_tokens": "use min_tokens",
    "num_return_sequences": "use n",
    "eos_token_id": "use stop_token_ids",
    "stop_strings": "use stop",
    "bad_words_ids": "use bad_words, which takes text",
    "pad_token_id": "nothing is ever padded, so leave it out",
    "guided_decoding": "use structured_outputs",
    "response_format": "use structured_outputs=StructuredOutputsParams(json=...)",
}

CONSTRAINT: Table = {
    **_each("backend disable_fallback", Ignored()),
    **_each("schema json_schema", "use json"),
    "disable_any_whitespace": IdleOnly(False, advice="it cannot go with whitespace_pattern"),
    "disable_additional_properties": IdleOnly(
        False, advice='put "additionalProperties": false in the schema'
    ),
    "structural_tag": IdleOnly(advice="use tools, or grammar"),
}

CALL: Table = {
    "priority": Ignored(),
    "chat_template_content_format": SERVER["chat_template_content_format"],
    "mm_processor_kwargs": IdleOnly({}, advice="pass it to LLM"),
    "tokenization_kwargs": IdleOnly({}, advice="use SamplingParams(truncate_prompt_tokens=...)"),
    "guided_options_request": IdleOnly(advice="use SamplingParams(structured_outputs=...)"),
}

BODY: Table = {
    **SAMPLING,
    # Labels, and hints about storage, billing or speed.
    **_each(
        """user store metadata service_tier safety_identifier prompt_cache_key prompt_cache_options
        prompt_cache_retention prediction priority request_id guided_decoding_backend
        client_metadata access_programs request_country cache_salt""",
        Ignored(),
    ),
    # How llama.cpp, Ollama and LM Studio load a model, keep its cache and report on it.
    **_each(
        """cache_prompt n_cache_reuse id_slot slot_id n_keep n_discard num_keep num_ctx keep_alive
        ttl num_batch num_gpu num_thread main_gpu low_vram numa use_mmap use_mlock f16_kv
        backend_sampling timings_per_token return_progress reasoning_format""",
        Ignored(),
    ),
    # Their other samplers: the value that switches each off, and then its settings.
    **_each("typical_p typ_p tfs_z", IdleOnly(1, advice=_OTHER_SAMPLER)),
    **_each("mirostat dynatemp_range xtc_probability", IdleOnly(0, advice=_OTHER_SAMPLER)),
    "top_n_sigma": IdleOnly(-1, 0, advice=_OTHER_SAMPLER),
    "adaptive_target": IdleOnly(-1, advice=_OTHER_SAMPLER),
    "dry_multiplier": IdleOnly(0, advice="use repetition_penalty"),
    **_each(
        """mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold adaptive_decay dry_base
        dry_allowed_length dry_penalty_last_n dry_sequence_breakers penalize_nl penalize_newline""",
        Ignored(),
    ),
    "min_keep": IdleOnly(0, 1),
    **_each("n_probs post_sampling_probs", IdleOnly(0, advice="use logprobs")),
    "lora": IdleOnly([], advice="name the adapter in model"),
    "modalities": IdleOnly(["text"]),
    "suffix": IdleOnly(""),
    **_each("echo return_tokens_as_token_ids", IdleOnly(False)),
    "chat_template": "only the operator can set a template, with --chat-template",
    "mm_processor_kwargs": "only the operator can set it, with --mm-processor-kwargs",
    "functions": "use tools",
    "function_call": "use tool_choice",
    # The advice for these is Python's.
    **_each("output_kind response_format max_completion_tokens", ""),
}


def keep_known(
    owner: str,
    given: Mapping[str, Any],
    known: Collection[str],
    table: Table,
    spell: Callable[[str], str] = repr,
) -> dict[str, Any]:
    """The `known` arguments. One error names all the others, apart from those that ask nothing."""
    problems: dict[str, str] = {}
    for name, value in given.items():
        if len(problems) == _MOST_NAMED:
            break
        rule = table.get(name, "")
        if name in known or isinstance(rule, Ignored) or (value is None and name in table):
            continue
        if isinstance(rule, str):
            problems[name] = unknown_name(name, known, rule, spell)
        elif value not in rule.idle:
            advice = f": {rule.advice}" if rule.advice else ""
            problems[name] = f"cannot honour {spell(name)} set to {brief(value)}{advice}"
    refuse_all(owner, problems)
    return {name: value for name, value in given.items() if name in known}
