"""A new user's folders, with a stand-in for the hub, and the commands that the user runs."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.daemons import LANEWAY, Daemons, clean_environment
from tests.support.hub import Faults, files_of, serve_hub

REPOSITORY = "some/model"


class User:
    def __init__(self, folder, daemons, files, faults, url, downloaded):
        self.folder, self.files, self.faults, self.downloaded = folder, files, faults, downloaded
        self.daemon = daemons.prepare()
        self.cache_dir, self.hub_cache = folder / "cache", folder / "hf/hub"
        self.config = folder / "laneway.toml"
        self.variables = {
            "HOME": folder,
            "HF_ENDPOINT": url,
            "HF_HOME": folder / "hf",
            "HF_HUB_CACHE": self.hub_cache,
            "HF_TOKEN": "",
            "OLLAMA_MODELS": folder / "ollama",
            "LANEWAY_SOCKET": self.daemon.socket,
            "LANEWAY_CACHE_DIR": self.cache_dir,
            "LANEWAY_STATE_DIR": self.daemon.state_dir,
        }

    def serve(self, **flags):
        self.daemon.flags = {"lanes": 4} | flags
        return self.daemon.launch(environment=self.variables).wait_ready()

    def start(self, *arguments, wrapper=(), **variables):
        return subprocess.Popen(
            [*wrapper, LANEWAY, *map(str, arguments)],
            cwd=self.folder,
            env=clean_environment(**self.variables | variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **options):
        """Give the output of a command that must succeed."""
        out, errors = (process := self.start(*arguments, **options)).communicate()
        assert process.returncode == 0, errors
        return out

    def refused(self, *arguments, **options):
        """Give the message of a command that must fail."""
        _, errors = (process := self.start(*arguments, **options)).communicate()
        assert (process.returncode, "Traceback" in errors) == (1, False), errors
        return errors

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def models(self):
        return {model["name"]: model for model in self.json("list")}

    def stored(self):
        """The name and size of each file of any size that a model takes, whole or not."""
        paths = [*self.hub_cache.glob("models--*/blobs/*"), *self.cache_dir.glob("*")]
        large = (p for p in paths if p.is_file() and p.suffix not in (".checked", ".origin"))
        return {path.name: path.stat().st_size for path in large if path.name != "lock"}

    def packed(self):
        return sorted(self.cache_dir.glob("*.weights"))


@contextmanager
def new_user(folder, checkpoint):
    """The hub has the `checkpoint` under every name."""
    files, faults = files_of(checkpoint), Faults()
    with ExitStack() as stack:
        hub = stack.enter_context(serve_hub(files, faults=faults))
        yield User(folder, stack.enter_context(Daemons(None, None)), files, faults, *hub)
