"""Keeps tokens and passwords out of the files, logs and trackers that users share."""

import re
from typing import Any

MASK = "***"

# `--hf-token`, `api_key`, `HF_TOKEN`; but not `--max-num-batched-tokens`, `mask_token_id` or `--tokenizer`.
_WORD = r"token|secret|password|passwd|credentials?|(?:api|access|secret)[-_]?key"
_NAME = rf"(?<![\w-])(?:[\w.-]{{0,64}}[-_.])?(?:{_WORD})"
_VALUE = r"""\[[^\]]*\]|"[^"]*"|'[^']*'|[^\s"',}&]+"""
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<kept>://)[^/\s]+(?=@)",  # a URL's user and password
        r"(?P<kept>[?&](?:key|auth|code|sig|[\w-]{0,64}signature)=)[^\s&\"']+",
        rf"(?P<kept>(?=--){_NAME}\s+)(?!--)(?:{_VALUE})(?:\s+[^\s-]\S*)*",  # a flag may take several values
        rf"""(?P<kept>{_NAME}(?:=|["']\s*:\s*))(?!none\b|null\b)(?:{_VALUE})""",
        r"(?P<kept>\bbearer\s+)[\w.~+/=-]+",
        r"(?P<kept>\b)hf_[a-z0-9]{30,}",
    )
]


def redact(text: str) -> str:
    for secret in _SECRETS:
        text = secret.sub(rf"\g<kept>{MASK}", text)
    return text


def without_secrets(tree: dict[str, Any]) -> dict[str, Any]:
    """Masks tokens in a dumped recipe's engine flags, and passwords in its URLs."""
    for keys in (tree.get("engine", {}), tree.get("regenerate", {})):
        if "args" in keys:
            keys["args"] = redact(keys["args"])
        if "urls" in keys:
            keys["urls"] = [redact(url) for url in keys["urls"]]
    return tree
