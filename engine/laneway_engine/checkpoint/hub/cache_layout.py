"""The hub's cache is read by its documented layout, since the hub's client is slow to import."""

from pathlib import Path


def repository_folder(repository: str, cache: str | None = None) -> Path:
    """Return a repository's folder in a cache, which is by default the one that is written to."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(cache or HF_HUB_CACHE, "--".join(["models", *repository.split("/")])).resolve()


def snapshots_of_main(folder: Path) -> list[Path]:
    """Return the folders of a repository's cached commits: `refs/main`, then newest first.

    A commit that only another branch or a tag names is left out, since it may be another model.
    """
    try:
        refs = {ref: ref.read_text().strip() for ref in folder.glob("refs/**/*") if ref.is_file()}
        main, named = refs[folder / "refs/main"], set(refs.values())
    except (KeyError, PermissionError):
        return []
    snapshots = [s for s in folder.glob("snapshots/*") if s.name == main or s.name not in named]
    return sorted(snapshots, key=lambda s: (s.name != main, -s.stat().st_mtime_ns))
