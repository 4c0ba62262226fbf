"""Keeping passwords and access tokens out of every file and message.

The keywords of a user's logger, callback or model have no field that could say they are secret. So a secret is
also told by its key's name, by its place in a URL, or by being the value of an environment variable with such a name.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"

_PASSWORD = r"passw(or)?d|passphrase|pwd"
_SPECIAL_TOKEN = r"(eos|bos|pad|unk|sep|cls|mask|end|start|stop|per)[_-]token"
_ACCESS_TOKEN = r"(^|[_-])(access|api|auth|bearer|bot|hf|hub|refresh|secret|session)[_-]token|^token"
# A model's `memory_token=learned` is a setting, and a logger's `key=9f86d081884c7d659a2f` a secret.
_WORD = re.compile(r"[a-z_-]{1,15}|<\S+>|\[\S+\]")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{20,}")
_SECRET_NAME = re.compile(
    rf"(^|[_-])({_PASSWORD}|secrets?|credentials?|auth|authorization|cookie|webhook|dsn|connection_string)([_-]|$)"
    rf"|{_PASSWORD.removesuffix('|pwd')}|token$|(^|(db|mail|smtp|user)[_-])pass$"
    r"|(api|access|private|account|license|secret)[_-]?key"
)
# The password may hold an unescaped @ or /, so the last @ ends it.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/@:]*:[^\s'\"]*|[^\s/@:]+)@")
_WEBHOOK = re.compile(r"(://hooks\.[^\s/]+/|://\S+?/webhook\w*/)[^\s'\"]+")  # Its path is all that a sender needs.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=('[^']*'|"[^"]*"|[^\s&;,'"]+)""")
_SHORTEST = 6  # A variable's value that is shorter would turn up in other words.


def redact(value: Any) -> Any:
    """A text, or a copy of nested plain values, with `MASK` in the place of each secret."""
    if isinstance(value, Mapping):
        return {name: MASK if _is_secret(str(name), item) else redact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    value = _WEBHOOK.sub(rf"\1{MASK}", _USER_INFO.sub(f"{MASK}@", value))
    value = _ASSIGNMENT.sub(lambda m: f"{m[1]}={MASK}" if _in_query(m[1], m[2]) else m[0], value)
    for name, secret in os.environ.items():
        if len(secret) >= _SHORTEST and name not in ("PWD", "OLDPWD") and _is_secret(name, secret):
            value = value if secret.startswith(("/", "~")) else value.replace(secret, MASK)  # A path is none.
    return value


def _is_secret(name: str, value: Any) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower()
    text = value if isinstance(value, str) else ""
    if re.search(r"(^|[_-])(keys?|tokens?)([_-]|$)", name) and _RANDOM.fullmatch(text):
        return not re.search(_SPECIAL_TOKEN, name)
    if not _SECRET_NAME.search(name) or re.search(_SPECIAL_TOKEN, name):
        return False
    if re.search(r"[_-]token$", name) and _WORD.fullmatch(text) and not re.search(_ACCESS_TOKEN, name):
        return False
    if type(value) in (int, float):
        return bool(re.search(_PASSWORD, name))
    return bool(value) and not isinstance(value, bool)


def _in_query(name: str, value: str) -> bool:
    return _is_secret(name, value) or name.lower().endswith(("sig", "signature"))
