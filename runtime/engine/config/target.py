"""Describes the model that the options name."""

from dataclasses import replace
from pathlib import Path

from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import is_cpu, listed_devices
from runtime.kernels import reads_fp8
from runtime.model.config import ModelConfig
from runtime.model.loading.describe import USUAL_RULES, LoadRules, load_config
from runtime.model.loading.hub import locate
from runtime.model.sampling.params import SamplingParams


def _template_text(template: str) -> str:
    """As in vLLM, the option is the template itself if it has any of Jinja's braces, and otherwise its file."""
    if "{" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"chat_template is neither a template nor a file that can be read: {error}") from error


def keeps_fp8(options: EngineOptions) -> bool:
    """Whether an FP8 checkpoint keeps its codes, which the kernels of every worker must then read."""
    return reads_fp8(on_cpu=any(map(is_cpu, listed_devices(options.device))))


def config_for(options: EngineOptions, longest: int = 2**31, rules: LoadRules = USUAL_RULES) -> ModelConfig:
    """Loads the model's config, with the options' tokenizer and template. `load_config` takes the other arguments."""
    config = load_config(
        options.model,
        options.dtype,
        options.max_model_len,
        longest,
        options.load_format,
        options.lora,
        options.quantization,
        options.kv_cache_dtype,
        options.revision,
        rules,
        keeps_fp8(options),
    )
    defaults = config.sampling_defaults
    if defaults.get("min_tokens", 0) > SamplingParams.max_tokens:  # The default max_tokens would contradict that.
        defaults = {"max_tokens": None} | defaults
    has_other_tokenizer = options.tokenizer not in (None, options.model)
    return replace(
        config,
        sampling_defaults=defaults,
        tokenizer_folder=str(locate(str(options.tokenizer)).absolute()) if has_other_tokenizer else None,
        chat_template=options.chat_template and _template_text(options.chat_template),
    )


def default_params_of(config: ModelConfig) -> SamplingParams:
    try:
        return SamplingParams(**config.sampling_defaults)
    except ValueError as error:
        raise ValueError(f"the generation_config.json of {config.name} is unusable: {error}") from error
