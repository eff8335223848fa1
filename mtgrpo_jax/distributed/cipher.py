"""Encrypts and authenticates what hosts send each other."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_NONCE_BYTES = 12


class NotAuthentic(Exception):
    """The data was changed, or was made with another key or under another name."""


class Cipher:
    """AES-GCM. Each message has a name that both sides know, and it decrypts under no other name."""

    def __init__(self, key: bytes) -> None:
        # The hosts' handshake uses `key` itself, so encryption gets a key that is derived from it.
        self._aes = AESGCM(HKDF(SHA256(), length=32, salt=None, info=b"mtgrpo cipher 1").derive(key))

    def encrypt(self, name: str, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._aes.encrypt(nonce, data, name.encode())

    def decrypt(self, name: str, data: bytes) -> bytes:
        try:
            return self._aes.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):  # the latter if there is not even a nonce
            raise NotAuthentic(name) from None
