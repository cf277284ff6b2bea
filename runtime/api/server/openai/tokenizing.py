"""The bodies of `/tokenize` and `/detokenize`, which are vLLM's."""

from typing import Any

from runtime.api.frontend import Frontend
from runtime.api.server.openai.calls import Body, conversation_of, refuse_the_rest
from runtime.api.text.tokenizer import check_unicode, encode_with
from runtime.checks import check_flag, check_list, shown

# This limit on characters or tokens is far beyond the context, since people count long texts.
_MAX_LENGTH = 2**20


def tokenize(frontend: Frontend, unread: Body) -> dict[str, Any]:
    tokenizer = frontend.intake.need_tokenizer("texts")
    with_names = check_flag("return_token_strs", unread.pop("return_token_strs", False))
    if "messages" in unread:
        if unread.get("add_special_tokens") is False:
            del unread["add_special_tokens"]
        conversation = conversation_of(unread)
        refuse_the_rest(unread)
        tokens = frontend.intake.tokenise(conversation).tokens
    else:
        text = unread.pop("prompt", None)
        add_special = check_flag("add_special_tokens", unread.pop("add_special_tokens", True))
        refuse_the_rest(unread)
        if not isinstance(text, str) or len(text) > _MAX_LENGTH:
            raise ValueError(f"give messages, or a prompt of at most {_MAX_LENGTH:,} characters, not {shown(text)}")
        check_unicode(text)
        tokens = encode_with(tokenizer.backend, text, add_special)
    names = list(map(tokenizer.backend.id_to_token, tokens)) if with_names else None
    return {"count": len(tokens), "max_model_len": frontend.config.context, "tokens": tokens, "token_strs": names}


def detokenize(frontend: Frontend, unread: Body) -> dict[str, Any]:
    if "tokens" not in unread:
        raise ValueError("tokens is missing")
    tokens = frontend.intake.checked_tokens(list(check_list("tokens", unread.pop("tokens"), _MAX_LENGTH)))
    refuse_the_rest(unread)
    return {"prompt": frontend.intake.need_tokenizer("texts").decode(tokens)}
