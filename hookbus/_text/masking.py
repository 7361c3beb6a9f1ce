"""Masks credentials in settings and text, and keeps settings that only sound like them."""

import functools
import os
import re
from collections.abc import Iterable

from hookbus._text.messages import valid_text

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDINGS = re.compile(
    r"(passwords?|passwd|passphrase|secrets?|credentials?|authorization|cookie|accesskeyid"
    r"|(api|access|secret|private|account|auth|license|encryption|signing|ssh|wandb|openai)keys?)\Z"
)
_VOCABULARY_TOKENS = frozenset(
    """
    pad padding eos bos eot unk oov sep cls class mask start end stop special blank image video
    audio boi eoi prefix suffix placeholder instance sentinel separator delimiter per next first
    last register
    """.split()
)
_NOT_A_VALUE = re.compile(
    r"(?i)|true|false|none|null|~|\?\?\?|\*+|\$\{[^,}]*\}|\$[A-Z_]+|[|>][+-]?|[\[{(]"
)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=]{20,}")

_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
    r"|(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|sk-[\w-]{20,}|xox[abeprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}\b"
    r"|AIza[\w-]{35}|dapi[0-9a-f]{32}|wandb_v1_\w{30,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
    r"|(?<=[Bb]earer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+",
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)(?!\d+(?:[/?#]|\Z))[^\s]{1,256}(@)(?=[\w\[])")
_URL_TOKEN = re.compile(r"(https?://)[^\s:/@]{16,256}(@)")
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,128})"
_QUOTED = r"""(?P<value>"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\[[^\]\n]*\]|\{[^}\n]*\}|"""
_SETTINGS = (
    # A line of YAML, TOML, INI or .env, whose value runs to the end of the line.
    (re.compile(rf"(?m)^[ \t]*(?:- |export )?{_NAME}[ \t]*[:=][ \t]*"), rf"{_QUOTED}[^\r\n]*)"),
    # Inside a command, URL, repr or JSON.
    (
        re.compile(rf"""{_NAME}["']?[ \t]?[:=][ \t]?"""),
        rf"{_QUOTED}(?:Basic |Bearer )?[^\s,;&)}}]*)",
    ),
    (re.compile(r"(?<![\w-])--(?P<name>[\w.-]{1,128})[ \t]+(?!-)"), rf"{_QUOTED}\S*)"),
)
_BLOCK_START = re.compile(
    r"""([ \t]*)["']?([\w.-]{1,128})["']?[ \t]*[:=][ \t]*(?:[|>][+-]?|[\[{])?\s*"""
)


def is_secret(name: str, value: object) -> bool:
    """Whether the setting `name` with this value is a credential."""
    kind = _kind_of_name(name)
    if kind is None or value is None or isinstance(value, bool):
        return False
    if not isinstance(value, str):
        return kind == "secret"
    if _NOT_A_VALUE.fullmatch(value):
        return False
    if kind == "token":
        return not value.startswith(("<", "[")) and not value.isdigit() and len(value) > 3
    return kind == "secret" or _RANDOM.fullmatch(value) is not None


def mask(text: str, known: Iterable[str] = ()) -> str:
    """Mask the credentials in free text, and any of the `known` ones wherever they stand."""
    text = valid_text(text)
    for secret in known:
        text = text.replace(secret, MASK)
    text = _SHAPES.sub(MASK, text)
    if "@" in text:
        text = _URL_TOKEN.sub(rf"\1{MASK}\2", _URL_PASSWORD.sub(rf"\1{MASK}\2", text))
    if "\n" in text:
        text = _mask_blocks(text)
    for name_pattern, value_pattern in _SETTINGS:
        text = _mask_settings(text, name_pattern, re.compile(value_pattern))
    return text


def mask_text(text: str) -> str:
    """Mask the credentials in free text, with those that the environment holds."""
    return mask(text, secrets_in())


def secrets_in(settings: Iterable[tuple[str, object]] = ()) -> list[str]:
    """The credentials in these settings and in the environment, longest first."""
    found = {
        value
        for name, value in (*os.environ.items(), *settings)
        if isinstance(value, str) and len(value) >= 8 and is_secret(name, value)
        if not value.startswith("/")  # The path to a key file is not the key.
    }
    return sorted(found, key=len, reverse=True)


@functools.lru_cache(maxsize=4096)
def _kind_of_name(name: str) -> str | None:
    words = [word.lower() for word in _WORDS.findall(name[-128:])]
    if not words:
        return None
    if _SECRET_ENDINGS.search("".join(words)) or (words[-1] == "pwd" and len(words) > 1):
        return "secret"
    if words[-1] == "pass" and words[-2:-1] in (["db"], ["smtp"], ["user"], ["admin"]):
        return "secret"
    if words[-1].endswith("token") or words[-1] == "auth":
        return None if _VOCABULARY_TOKENS.intersection(words[-2:-1]) else "token"
    return "key" if words[-1] in ("key", "sig", "signature") else None


def _mask_settings(text: str, name_pattern: re.Pattern[str], value_pattern: re.Pattern[str]) -> str:
    pieces, done = [], 0
    for setting in name_pattern.finditer(text):
        if setting.start() < done or _kind_of_name(setting["name"]) is None:
            continue
        value = value_pattern.match(text, setting.end(), setting.end() + 2**14)
        if value and is_secret(setting["name"], value[0].strip().strip("\"'")):
            quote = value[0][0] if value[0][0] in "\"'" else ""
            pieces += [text[done : value.start()], quote, MASK, quote]
            done = value.end()
    return "".join([*pieces, text[done:]])


def _mask_blocks(text: str) -> str:
    """Mask what is indented under a secret's name, as YAML and pretty JSON have it."""
    lines, depth, kind = text.splitlines(keepends=True), None, None
    for index, line in enumerate(lines):
        content = line.strip()
        indent = len(line) - len(line.lstrip())
        if depth is not None and content:
            inside = indent > depth or (indent == depth and content.startswith("- "))
            # Under `token` or `auth`, nested settings are judged by their own names.
            if inside and (kind == "secret" or ":" not in content):
                lines[index] = line.replace(content, MASK, 1)
                continue
            depth = None
        start = _BLOCK_START.fullmatch(line) if len(line) < 512 else None
        if start and (kind := _kind_of_name(start[2])) in ("secret", "token"):
            depth = indent
    return "".join(lines)
