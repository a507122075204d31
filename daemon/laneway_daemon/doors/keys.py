"""API keys: the file that lists them, and who a presented key is."""

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path

from laneway_abi.protocol.options import PRIORITIES, Priority
from laneway_daemon.settings import Settings, SettingsError

_PRIORITIES: dict[str, Priority] = {priority: priority for priority in PRIORITIES}


@dataclass(frozen=True)
class Key:
    digest: bytes
    highest: Priority

    @property
    def owner(self) -> str:
        return f"key:{self.digest.hex()[:32]}"


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def keys_for(settings: Settings) -> list[Key]:
    return read_keys(Path(settings.api_key_file)) if settings.api_key_file else []


def read_keys(path: Path) -> list[Key]:
    """A line is a key, and then perhaps its highest priority. No message quotes the file."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise SettingsError(f"cannot read the API keys in {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"the API keys in {path} are not UTF-8 text") from None
    keys: dict[str, Key] = {}
    for number, line in enumerate(lines, 1):
        if not (words := f" {line.expandtabs()}".partition(" #")[0].split()):
            continue
        key, highest = words[0], _PRIORITIES.get(" ".join(words[1:]).lower() or "interactive")
        if not highest or not (key.isascii() and key.isprintable()) or set(key) & set(",;\"'"):
            raise SettingsError(
                f"{path}, line {number}: write a key (ASCII, with no comma, semicolon or quote), "
                f"and then perhaps a space and one of {', '.join(_PRIORITIES)}"
            )
        if key in keys:
            raise SettingsError(f"{path}, line {number}: this key is listed twice")
        keys[key] = Key(_digest(key), highest)
    if not keys:
        raise SettingsError(f"{path} lists no API key")
    return list(keys.values())


def find_key(keys: list[Key], presented: str) -> Key | None:
    """Compares with every key, each in constant time."""
    digest = _digest(presented)
    matches = [key for key in keys if hmac.compare_digest(key.digest, digest)]
    return matches[0] if matches else None
