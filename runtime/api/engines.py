"""Chooses and starts the engine that the options describe."""

from runtime.api.tokenizer import Tokenizer
from runtime.engine.options import EngineOptions
from runtime.engine.protocol import Engine
from runtime.engine.startup import start_local
from runtime.engine.trace import Trace
from runtime.model.config import ModelConfig
from runtime.model.describe import load_config


def load_draft_config(options: EngineOptions, target: ModelConfig, tokenizer: Tokenizer | None) -> ModelConfig | None:
    if options.draft_model in (None, "ngram"):
        return None
    draft = load_config(
        str(options.draft_model), options.dtype, longest=target.context, load_format=options.load_format
    )
    draft_tokenizer = Tokenizer.load(draft)
    if tokenizer and draft_tokenizer:
        # Vocabularies may be padded differently, and one may add tokens at the end; those they share must agree.
        ours, theirs = (
            {index: token for token, index in each.vocabulary().items()} for each in (tokenizer, draft_tokenizer)
        )
        for index in sorted(ours.keys() & theirs.keys()):
            if ours[index] != theirs[index]:
                raise ValueError(
                    f"the draft {draft.name} has another tokenizer than {target.name}: "
                    f"token {index} is {theirs[index]!r} there and {ours[index]!r} here"
                )
    return draft


def start_engine(options: EngineOptions, config: ModelConfig, tokenizer: Tokenizer | None, trace: Trace) -> Engine:
    if options.ranks > 1:
        from runtime.pipeline.engine import PipelineEngine

        serve_if_not_first_rank(options)
        return PipelineEngine(options, config, trace)
    draft = load_draft_config(options, config, tokenizer)
    if options.pooled and draft:
        from runtime.pool.startup import start_pool

        return start_pool(options, config, draft, trace)
    return start_local(options, config, draft, trace)


def serve_if_not_first_rank(options: EngineOptions) -> None:
    """Under torchrun every process runs the same program. In all but the first, this serves a stage and then exits."""
    from runtime.pipeline.rendezvous import join_driver, torchrun_rank

    if options.ranks > 1 and torchrun_rank():
        join_driver()
