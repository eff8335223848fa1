"""The model that plays the customer or the judge, as the environment's options name it."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from mtgrpo_jax import ChatClient, UserError


class ChatEndpoint:
    """`role` is "user" or "judge". The key, if the URL needs one, is in MTGRPO_USER_API_KEY or MTGRPO_JUDGE_API_KEY."""

    def __init__(self, role: str, url: str, model: str, patience: float) -> None:
        variable, parts = f"MTGRPO_{role.upper()}_API_KEY", urlsplit(url)
        if parts.scheme not in ("http", "https") or not model:
            raise UserError(f"Give both {role}_url, such as http://127.0.0.1:8000/v1, and {role}_model.")
        if parts.username or parts.password or parts.query:
            raise UserError(f"{role}_url is saved with the run, so it may hold no login or query. Set {variable}.")
        self._client = ChatClient(url, model, name=role, key_variable=variable, patience=patience)

    async def ask(self, instructions: str, transcript: Iterable[tuple[str, str]], form: str = r"(?s).+") -> str:
        """The model's reply to a transcript of (speaker, text), or what the group in `form` finds in it."""

        def read(reply: str) -> str:
            if not (found := re.search(form, reply)):
                raise ValueError
            return found[found.lastindex or 0]

        quoted = ChatClient.quote(transcript)
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": quoted}]
        return await self._client.ask(messages, read)
