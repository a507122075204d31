"""A model is taken from the commit of its repository that is here, or else from the newest."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from laneway_abi.processes.packer import Download, Folders
from laneway_abi.sources import HubName
from laneway_engine.checkpoint.hub.cache_layout import repository_folder, snapshots_of_main
from laneway_engine.checkpoint.hub.errors import explaining_failures, why_unreachable
from laneway_engine.checkpoint.hub.receipts import Receipts
from laneway_engine.checkpoint.hub.revisions import Revision, RevisionRecord
from laneway_engine.checkpoint.progress import Stages
from laneway_engine.contract import LoadError

if TYPE_CHECKING:  # it imports the hub's client, which a warm start does not wait for
    from laneway_engine.checkpoint.hub.download import Downloader

_ANSWER_TIMEOUT_S = 10  # for the hub's first answer, if there is a download to fall back on


class HubModel(Protocol):
    """This interface lets a `Repository` list and download one model's files.

    `_HubCheckpoint` implements it for safetensors, and `HubGguf` for a GGUF.
    """

    def files_in(self, snapshot: Path, *, guess: bool) -> list[str]:
        """Return the names of the files that the model needs in a cached commit's folder.

        Some may not be downloaded yet. With `guess`, the best match among the downloaded files will
        do, even if the repository may have a better one.
        """

    def download(self, downloader: "Downloader") -> list[str]:
        """Download the model, and return the names of the files that it needs."""


class Snapshot(NamedTuple):
    """This is a cached commit's folder, with the names of a model's files in it."""

    folder: Path
    files: list[str]

    @property
    def is_whole(self) -> bool:
        """Return whether all the files have been downloaded."""
        return bool(self.files) and all((self.folder / name).exists() for name in self.files)


@dataclass(frozen=True)
class HubAccess:
    """This says how a run of the packer uses the hub. Without `folders`, it records nothing."""

    folders: Folders | None = None
    download: Download = "missing"
    stages: Stages = Stages()  # noqa: RUF009  (it is frozen)


class Repository:
    """This finds or downloads one model on the hub, for one run of the packer."""

    def __init__(self, name: HubName, access: HubAccess) -> None:
        self.name, self._access = name, access
        self._folders = [repository_folder(name.repository)]
        self._cache_dir = self.record = self._receipts = None
        if folders := access.folders:
            self._cache_dir = Path(folders.cache_dir)
            self.record = RevisionRecord(self._cache_dir, name)
            self._receipts = Receipts(self._cache_dir, self._folders[0])
            if folders.extra_hub_cache:
                self._folders.append(repository_folder(name.repository, folders.extra_hub_cache))

    @property
    def is_recorded(self) -> bool:
        """Return whether the model has been served or pulled before."""
        return bool(self.record and self.record.stored)

    def obtain(self, model: HubModel) -> Snapshot:
        """Return the folder and the files of the commit to serve, downloading it if need be.

        That is the recorded one, or else any that is here. The newest is fetched only if there is
        none, or if it is asked for and the hub answers. Call `settle` once it has proved usable. A
        failed download raises LoadError.
        """
        download = self._access.download
        if self._receipts and download != "never":
            self._receipts.hold()
        if (here := self._find_here(model)) and download != "newest":
            return here
        fallback = here or self._find_downloaded(model, guess=True)
        if download == "never":
            if not fallback:
                raise LoadError(f"{self.name} has not been downloaded; pull it")
            return fallback
        if fallback and (cause := why_unreachable(self.name.repository, _ANSWER_TIMEOUT_S)):
            print(
                f"The Hugging Face hub did not answer ({cause}), so {self.name} is taken as it was "
                f"downloaded: {fallback.folder / fallback.files[0]}",
                file=sys.stderr,
            )
            return fallback
        consequence = "keeps its old revision" if here else "is not on this machine"
        with explaining_failures(self.name.repository, f"{self.name} {consequence}"):
            return self._choose(self._download(model, here))

    def settle(self) -> None:
        """Record the commit that was obtained, so that later runs serve the same one."""
        if self.record:
            self.record.save(updating=self._access.download == "newest")

    def _download(self, model: HubModel, here: Snapshot | None) -> Snapshot:
        """Download the newest commit, unless it is `here` in the cache that is only read.

        If the model is refused, the small files that showed why are deleted again.
        """
        from laneway_engine.checkpoint.hub.download import Downloader, Interrupted

        stages = self._access.stages
        downloader = Downloader(self.name.repository, self._receipts, self._cache_dir, stages)
        if here and here.folder.name == downloader.commit and here.folder != downloader.snapshot:
            return here
        try:
            files = model.download(downloader)
        except LoadError as error:
            if self._receipts and not isinstance(error, Interrupted):
                with suppress(OSError):
                    self._receipts.delete(lambda receipt: receipt.link in downloader.added)
            raise
        with suppress(OSError):
            downloader.name_as_main()
        return Snapshot(downloader.snapshot, files)

    def _find_here(self, model: HubModel) -> Snapshot | None:
        """Return the recorded commit if it is whole, or else any that is, and record that."""
        if self.record and (stored := self.record.stored):
            for folder in self._folders:
                if (here := Snapshot(folder / "snapshots" / stored.commit, stored.files)).is_whole:
                    return here
        if (found := self._find_downloaded(model, guess=False)) and self.record:
            self._choose(found)
            self.record.save()
        return found

    def _find_downloaded(self, model: HubModel, *, guess: bool) -> Snapshot | None:
        """Return a commit of a model that is whole in a cache, if there is one."""
        snapshots = (each for folder in self._folders for each in snapshots_of_main(folder))
        found = (Snapshot(each, model.files_in(each, guess=guess)) for each in snapshots)
        return next((snapshot for snapshot in found if snapshot.is_whole), None)

    def _choose(self, snapshot: Snapshot) -> Snapshot:
        """Make a commit the one that the record will store, and return it."""
        if self.record:
            self.record.chosen = Revision(snapshot.folder.name, snapshot.files)
        return snapshot
