"""The environment variables of an agent's command: the endpoint's, and the trainer's own without its secrets."""

import os
import re
from collections.abc import Sequence

from mtgrpo_jax.agents.protocol import AgentEndpoint
from mtgrpo_jax.errors import UserError, did_you_mean
from mtgrpo_jax.system.masking import secrets_in

_SECRET_NAME = re.compile(
    r"((^|_|API|ACCESS)KEYS?|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|COOKIES?|WEBHOOK|CONNECTION_STRING"
    r"|(^|_)(PASS|PAT|AUTH|AUTHORIZATION|JWT|DSN)|_PWD)\d*(_|$)",
    re.I,
)
# These would send the agent's calls to another provider, or send the user's own account with them.
_OTHER_PROVIDER = re.compile(
    r"(OPENAI|ANTHROPIC|CLAUDE_CODE)_(\w+_)?(HEADERS|PROXY|BASE|URL|HOST|ENDPOINT|API_TYPE|ORG_ID|ORGANIZATION)"
    r"|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY)|ANTHROPIC_(BEDROCK|VERTEX|FOUNDRY)_\w+|AZURE_(OPENAI|API)_\w+"
    r"|GOOGLE_GENAI_USE_VERTEXAI|USE_LITELLM_PROXY|LITELLM_PROXY_\w+"
)


def agent_variables(endpoint: AgentEndpoint, allowed: Sequence[str]) -> dict[str, str]:
    hidden = withheld(allowed)
    return {name: value for name, value in os.environ.items() if name not in hidden} | _for_endpoint(endpoint)


def withheld(allowed: Sequence[str]) -> list[str]:
    """The names of this process's variables that a command does not get."""
    return sorted(name for name, value in os.environ.items() if name not in allowed and _is_private(name, value))


def check_allowed(allowed: Sequence[str]) -> None:
    ours = _for_endpoint(AgentEndpoint("", ""))
    for name in allowed:
        if not re.fullmatch(r"[A-Z_][A-Z\d_]*", name) and name not in os.environ:  # it may be the secret itself
            raise UserError("env.agent_variables takes the names of variables that are set, and not their values.")
        if name in ours:
            raise UserError(
                f"env.agent_variables names {name}, which leads the agent to the model that is trained. "
                "Give a tool's own key or address another name."
            )
        if name not in os.environ:
            raise UserError(f"env.agent_variables names {name}, which is not set.{did_you_mean(name, os.environ)}")


def _is_private(name: str, value: str) -> bool:
    """The value counts too, as with the password in a database's URL."""
    return bool(_SECRET_NAME.search(name) or _OTHER_PROVIDER.fullmatch(name) or any(secrets_in(name, value)))


def _for_endpoint(endpoint: AgentEndpoint) -> dict[str, str]:
    root = endpoint.base_url.removesuffix("/v1")
    ours = {
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,  # LangChain prefers this name, and ANTHROPIC_API_URL
        "OPENAI_API_KEY": endpoint.api_key,
        "ANTHROPIC_BASE_URL": root,
        "ANTHROPIC_API_URL": root,
        "ANTHROPIC_API_KEY": endpoint.api_key,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "PYTHONUNBUFFERED": "1",  # or the last output of an agent that hangs would stay in its buffer
    }
    if "ANTHROPIC_AUTH_TOKEN" in os.environ:
        ours["ANTHROPIC_AUTH_TOKEN"] = endpoint.api_key
    return ours
