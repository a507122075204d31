"""API keys are read from a file, and the key that a request presents is looked up among them."""

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from laneway_abi.protocol.options import PRIORITIES, Priority
from laneway_daemon.settings import Settings, SettingsError

_PRIORITIES: dict[str, Priority] = {priority: priority for priority in PRIORITIES}


@dataclass(frozen=True)
class Key:
    """A key is one API key from `--api-key-file`, kept only as its SHA-256.

    If its line gives a `priority`, its requests have that unless they ask for a lower one. An
    `admin` may manage models, if `--allow-manage` is set.
    """

    digest: bytes
    priority: Priority | None
    admin: bool = False

    @property
    def highest(self) -> Priority:
        """Return the highest priority that requests with this key may have."""
        return self.priority or PRIORITIES[0]

    @property
    def owner(self) -> str:
        """Return this key's `Caller.owner`, "key:HASH", under which its prompts are cached."""
        return f"key:{self.digest.hex()[:32]}"


def _digest(key: str) -> bytes:
    """Return a key's SHA-256."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def keys_for(settings: Settings) -> list[Key]:
    """Read the API keys in `--api-key-file`, or return an empty list if it is not set."""
    return read_keys(Path(settings.api_key_file)) if settings.api_key_file else []


def read_keys(path: Path) -> list[Key]:
    """Read a file of API keys, or raise SettingsError if it is unreadable or malformed."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read the API keys in {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"the API keys in {path} are not UTF-8 text") from None
    return parse_keys(text, str(path))


def parse_keys(text: str, path: str) -> list[Key]:
    """Read API keys, each on a line with perhaps its priority and the word `admin`.

    Raise SettingsError if the text is malformed or lists no key. No error message quotes it.
    """
    keys: dict[str, Key] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := f" {line.expandtabs()}".partition(" #")[0].split()):
            continue
        key, marks = words[0], [word.lower() for word in words[1:]]
        stated = " ".join(mark for mark in marks if mark != "admin")
        is_plain = key.isascii() and key.isprintable() and not set(key) & set(",;\"'")
        if not is_plain or (stated and stated not in _PRIORITIES):
            raise SettingsError(
                f"{path}, line {number}: write a key (ASCII, with no comma, semicolon or quote), "
                f"and then perhaps one of {', '.join(_PRIORITIES)}, and perhaps admin"
            )
        if key in keys:
            raise SettingsError(f"{path}, line {number}: this key is listed twice")
        keys[key] = Key(_digest(key), _PRIORITIES.get(stated), "admin" in marks)
    if not keys:
        raise SettingsError(f"{path} lists no API key")
    return list(keys.values())


def find_key(keys: list[Key], presented: str) -> Key | None:
    """Return the API key that matches the one a client sent, or None if none does.

    Every key is compared, in constant time.
    """
    digest = _digest(presented)
    matches = [key for key in keys if hmac.compare_digest(key.digest, digest)]
    return matches[0] if matches else None
