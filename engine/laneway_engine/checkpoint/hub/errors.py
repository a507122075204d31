"""The hub's refusals are put into words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from laneway_engine.contract import LoadError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@contextmanager
def explaining_failures(repository: str, consequence: str) -> Iterator[None]:
    """Turn any failure of the hub's client into a LoadError that opens with `consequence`."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the hub's client raises many unrelated kinds
        raise LoadError(f"{consequence}, and {_explain(repository, error)}") from None


def why_unreachable(repository: str, timeout_s: float) -> str | None:
    """Ask the hub about a repository, and return the error's text, or None on success."""
    from huggingface_hub import HfApi

    try:
        HfApi().repo_info(repository, timeout=timeout_s)
    except Exception as error:  # the hub's client raises many unrelated kinds
        return _on_one_line(error)
    return None


def _explain(repository: str, error: Exception) -> str:
    """Return why the hub did not serve a repository, and what might help."""
    from huggingface_hub import constants, errors, get_token

    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"it cannot be stored in {constants.HF_HUB_CACHE}: {error.strerror}"
    if isinstance(error, errors.GatedRepoError):
        then = ", with the account that your token is from" if get_token() else f", then {_LOG_IN}"
        return f"it is gated: ask for access at {constants.ENDPOINT}/{repository}{then}"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    advice = f"check the spelling, or if it is private, {_LOG_IN}"
    if "/" not in repository:
        advice = "write OWNER/NAME, or ollama:NAME for a model that Ollama has pulled"
    if isinstance(error, errors.RepositoryNotFoundError) or (status == 401 and not get_token()):
        return f"the Hugging Face hub has no such repository; {advice}"
    if status == 401:
        return f"the Hugging Face hub refused your token; {_LOG_IN}"
    hint = f"; {advice}" if status in (403, 404) else ""
    return f"the Hugging Face hub did not serve it: {_on_one_line(error)}{hint}"


def _on_one_line(error: Exception) -> str:
    """Return an error's message on one line, or else the name of its class."""
    return " ".join(str(error).split())[:500].rstrip(".") or type(error).__name__
