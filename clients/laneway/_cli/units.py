"""The text of the systemd units, and of a first configuration, is put together here."""

import json
import os
import re
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from laneway import InvalidRequest
from laneway._cli import hub_access, ollama_access
from laneway_abi.defaults import DEFAULT_MODEL, SYSTEM_SOCKET
from laneway_abi.processes.children import EXIT_BAD_SETTINGS, EXIT_CANNOT_START
from laneway_abi.protocol.records import EngineSetting
from laneway_abi.sources import local_path, ollama_name

# ProtectHome and PrivateTmp hide these from the service.
_HIDDEN_FOLDERS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_PACKAGES = ("laneway", "laneway_abi", "laneway_daemon", "laneway_engine")
_SETUP_FAILURES = range(200, 256)  # systemd's exit statuses for a service that it could not set up

_SERVICE = """\
[Unit]
Description=Laneway LLM inference daemon
Requires=laneway.socket
After=laneway.socket network.target
# Reaching a start limit would take the socket down for good.
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={executable} serve --config {config}{keys}
# With "+", this runs outside the sandbox, where it can read the key file and send it to the daemon.
ExecReload=+{executable} reload --socket %t/laneway/{socket}{key_file}
SyslogIdentifier=laneway
WatchdogSec=30
Restart=on-failure
RestartSec=1
RestartPreventExitStatus={no_restart}
# The daemon drains, and needs its workers for that. It also replaces one that the OOM killer takes.
KillMode=mixed
OOMPolicy=continue
{state}
CacheDirectory=laneway
{hub}
UMask=0077

NoNewPrivileges=yes
LockPersonality=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
RestrictNamespaces=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service
SystemCallFilter=~@privileged
# The workers confine themselves with these.
SystemCallFilter=landlock_create_ruleset landlock_add_rule landlock_restrict_self
{sandbox}

[Install]
WantedBy={target}
Also=laneway.socket
"""

# A user's systemd can apply these only inside a user namespace.
_PRIVILEGED_SETTINGS = (
    "CapabilityBoundingSet=",
    "PrivateTmp=yes",
    "ProtectSystem=strict",
    "ProtectProc=invisible",
    "ProtectControlGroups=yes",
    "ProtectHostname=yes",
    "ProtectKernelLogs=yes",
    "ProtectKernelModules=yes",
    "ProtectKernelTunables=yes",
)

_SOCKET = """\
[Unit]
Description=Laneway LLM inference daemon's sockets

[Socket]
{listen}
SocketMode={mode}
FreeBind=yes
# A connection left waiting would start a service that cannot be set up again and again.
FlushPending=yes

[Install]
WantedBy=sockets.target
"""


@dataclass(frozen=True)
class InstallPlan:
    """This holds the choices of `laneway service install`, and renders the files that it writes.

    Those are the two systemd units and a first `laneway.toml`. Its paths are those of the target
    machine, without `--root`.
    """

    user: bool
    models: list[str]
    http: str | None
    api_key_file: Path | None
    full_sandbox: bool = True  # a user's service needs user namespaces for it
    state_folder: Path | None = None  # None leaves it to systemd, as for the system's service
    engine: EngineSetting | None = None
    library: bool = True
    shared_hub_cache: Path | None = None  # the installing user's

    @property
    def _config_home(self) -> Path:
        """Return the folder that holds the units and the configuration: the user's, or /etc."""
        return (
            Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
            if self.user
            else Path("/etc")
        )

    @property
    def config_path(self) -> Path:
        """Return the path of the service's config file."""
        return self._config_home / "laneway/laneway.toml"

    def units(self) -> dict[Path, str]:
        """Return the text of the service unit and of the socket unit, by their paths."""
        folder = self._config_home / ("systemd/user" if self.user else "systemd/system")
        return {
            folder / "laneway.service": self._service_unit(),
            folder / "laneway.socket": self._socket_unit(),
        }

    def config_text(self) -> str:
        """Return the text of a new `laneway.toml`, which serves its models and the library.

        A model that is a local path is made absolute.
        """
        names = [
            str(path.absolute()) if (path := local_path(m)).exists() else m
            for m in self.models or [DEFAULT_MODEL]
        ]
        line = f"model = {json.dumps(names if len(names) > 1 else names[0], ensure_ascii=False)}"
        line += f'\nengine = "{self.engine}"' if self.engine else ""
        line += "\nlibrary = true  # also serve what `laneway pull` adds"
        return f"# Every flag of `laneway serve --help` can be a key here.\n{line}\n"

    def _service_unit(self) -> str:
        """Return the text of laneway.service."""
        sandbox = self._privileged_settings() if self.full_sandbox else []
        sandbox += self._ollama_settings()
        if self.api_key_file:
            source = _escape_path(self.api_key_file.absolute())
            sandbox.append(f"LoadCredential=api-keys:{source}")
        return _SERVICE.format(
            executable=_quote_path(Path(sys.argv[0]).absolute()),
            config=_quote_argument(self.config_path),
            keys=" --api-key-file ${CREDENTIALS_DIRECTORY}/api-keys" if self.api_key_file else "",
            socket=SYSTEM_SOCKET.name,
            key_file=(
                f" --api-key-file {_quote_argument(self.api_key_file.absolute())}"
                if self.api_key_file
                else ""
            ),
            hub="\n".join(self._hub_settings()),
            no_restart=" ".join(map(str, (EXIT_BAD_SETTINGS, EXIT_CANNOT_START, *_SETUP_FAILURES))),
            state=(
                f'Environment="STATE_DIRECTORY={_escape_path(self.state_folder)}"'
                if self.state_folder
                else "StateDirectory=laneway\nStateDirectoryMode=0700"
            ),
            sandbox="\n".join(sandbox),
            target="default.target" if self.user else "multi-user.target",
        )

    def _hub_settings(self) -> list[str]:
        """Return the service unit's lines that lead the daemon to the Hugging Face caches.

        A user's service shares the user's cache and token, and still reads the cache that release
        0.1.0 gave it. The system's service has its own, and only reads the installing user's.
        """
        own = "%C/laneway/huggingface"
        if self.user:
            given = hub_access.own_variables().items()
            lines = [f'Environment="{name}={_escape_path(path)}"' for name, path in given]
            return [*lines, f"Environment=LANEWAY_EXTRA_HUB_CACHE={own}/hub"]
        lines = [f"Environment=HF_HOME={own}"]
        if self.shared_hub_cache:
            lines.append(
                f'Environment="LANEWAY_EXTRA_HUB_CACHE={_escape_path(self.shared_hub_cache)}"'
            )
        return lines

    @property
    def _serves_ollama(self) -> bool:
        """Return whether any of the models is in an Ollama store, or the library's might be."""
        return self.library or any(map(ollama_name, self.models))

    def _ollama_settings(self) -> list[str]:
        """Return the service unit's lines that lead the daemon to its models' Ollama stores."""
        lines = []
        if self._serves_ollama:
            if store := ollama_access.own_store():
                lines.append(f'Environment="OLLAMA_MODELS={_escape_path(store)}"')
            if not self.user and (group := ollama_access.service_group()):
                lines.append(f"SupplementaryGroups={group}")
        return lines

    def _privileged_settings(self) -> list[str]:
        """Return the service unit's sandbox lines that take root, or a user namespace, to apply."""
        lines = list(_PRIVILEGED_SETTINGS)
        if self.user:
            # Never for the system: in a user namespace, every peer would have the same uid.
            lines += ["PrivateUsers=yes", "ProtectHome=read-only", "ReadWritePaths=%C/laneway"]
            if self.shared_hub_cache:
                lines.append(f'ReadWritePaths="-{_escape_path(self.shared_hub_cache)}"')
        else:
            lines += ["DynamicUser=yes", "ProtectHome=tmpfs"]
        if self.state_folder:  # with "-", the daemon still serves if the folder was deleted
            lines.append(f'ReadWritePaths="-{_escape_path(self.state_folder)}"')
        lines += [f"BindReadOnlyPaths={_quote_path(path)}" for path in self._folders_to_expose()]
        stores = [ollama_access.own_store()] * self._serves_ollama
        stores += [self.shared_hub_cache] * (not self.user)
        # With "-", the service still starts after a store is deleted, as by uninstalling Ollama.
        hidden = (
            path for path in stores if path and any(map(path.is_relative_to, _HIDDEN_FOLDERS))
        )
        return lines + [f'BindReadOnlyPaths="-{_escape_path(path)}"' for path in hidden]

    def _folders_to_expose(self) -> list[Path]:
        """Return the folders of code and models that `ProtectHome` or `PrivateTmp` would hide."""
        specs = filter(None, map(find_spec, _PACKAGES))
        code = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
        wanted: list[str | Path] = [
            sys.prefix,
            sys.base_prefix,
            Path(sys.argv[0]).absolute().parent,
            *code,
        ]
        for model in (local_path(name).absolute() for name in self.models):
            if model.exists():  # a hub snapshot's files are links to another folder
                folder = model if model.is_dir() else model.parent  # a GGUF may have more parts
                files = folder.iterdir() if model.is_dir() else [model]
                wanted += [folder, *(file.resolve().parent for file in files)]
        needed = set(map(Path, wanted))
        outermost = (path for path in needed if not needed & set(path.parents))
        return sorted(path for path in outermost if any(map(path.is_relative_to, _HIDDEN_FOLDERS)))

    def _socket_unit(self) -> str:
        """Return the text of laneway.socket.

        It raises `InvalidRequest` for a malformed HTTP address, and prints a warning for one beyond
        loopback that has no API keys.
        """
        listen = [f"%t/laneway/{SYSTEM_SOCKET.name}"]
        if self.http:
            parts = re.fullmatch(r"(localhost|[0-9.]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", self.http)
            if not parts or not 0 < int(parts[2]) < 2**16:
                raise InvalidRequest(
                    f"--http cannot be {self.http!r}; give ADDRESS:PORT, such as 127.0.0.1:8080"
                )
            if not (self.api_key_file or parts[1].startswith(("localhost", "127.", "[::1]"))):
                print(
                    "Beyond loopback, the daemon needs --api-key-file, or allow_keyless = true.",
                    file=sys.stderr,
                )
            listen.append(self.http.replace("localhost", "127.0.0.1"))
        lines = "\n".join(f"ListenStream={address}" for address in listen)
        return _SOCKET.format(listen=lines, mode="0600" if self.user else "0666")


def _escape_path(path: Path) -> str:
    """Return a path with `%` doubled for a systemd unit, or raise `InvalidRequest` if it is unsafe.

    A double quote, a colon, a backslash or an unprintable character makes it unsafe.
    """
    if not str(path).isprintable() or set(str(path)) & set('"\\:'):
        raise InvalidRequest(
            f"a unit cannot name {str(path)!r}; use a path with no quote, colon or backslash"
        )
    return str(path).replace("%", "%%")


def _quote_path(path: Path) -> str:
    """Return a path escaped for a systemd unit and in quotes, so that it may hold spaces."""
    return f'"{_escape_path(path)}"'


def _quote_argument(path: Path) -> str:
    """Return a path as an argument of a unit's command, in which `$` would start a variable."""
    return _quote_path(path).replace("$", "$$")
