"""Whether a call is let in, by its key or by the web page that made it."""

import hmac
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from runtime.api.server.failures import Failure
from runtime.checks import shown

Headers = Mapping[str, str]

_LOOPBACK_NAME = re.compile(r"(.+\.)?localhost|127\.0\.0\.1|::1")


def _is_from_another_site(headers: Headers) -> bool:
    """Whether a browser made the call for a page that is neither on its own machine nor behind this server's proxy."""
    origin = headers.get("Origin", "")
    parts = urlsplit(origin)
    # This server has no TLS, so a site that points its own name at it cannot be the same origin over HTTPS.
    if parts.scheme == "https" and headers.get("Sec-Fetch-Site") == "same-origin":
        return False
    if parts.scheme in ("http", "https"):
        return not _LOOPBACK_NAME.fullmatch(parts.hostname or "")
    return origin == "null"  # Any site can send this origin, from a sandboxed frame.


def check_origin(headers: Headers) -> None:
    """Refuses other sites' pages. A server with no key needs this, since any open page could call it on loopback."""
    if _is_from_another_site(headers):
        origin = shown(headers["Origin"])
        raise Failure(403, f"calls from the web page {origin} need a server with --api-key", "bad_origin")


def check_key(headers: Headers, api_key: str) -> None:
    """Refuses a call that has the key neither as a bearer token, as OpenAI takes it, nor in Anthropic's header."""

    def is_the_key(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="surrogateescape"), api_key.encode(errors="surrogateescape"))

    scheme, _, token = headers.get("Authorization", "").partition(" ")
    has_bearer_token = scheme.lower() == "bearer" and is_the_key(token)
    if not (has_bearer_token or is_the_key(headers.get("X-Api-Key", ""))):
        raise Failure(401, "the API key is missing or wrong", "invalid_api_key")
