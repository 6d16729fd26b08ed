"""Ids on the Hugging Face hub, and their files in its cache."""

import functools
import logging
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from jaxmem.errors import UserError

_WORD = r"\w[\w.-]*"
ID = re.compile(
    rf"(?P<repo>{_WORD}/{_WORD})(?P<before>(?:/{_WORD})*)"
    rf"(?:@(?P<revision>(?:refs/{_WORD}/)?\w[\w.%+-]*)(?P<after>(?:/{_WORD})*))?"
)
_STATUS = {
    401: "It is private, gated or misspelt. Check the name, or run `hf auth login`.",
    403: "Access is refused, by the model's terms or by a proxy. Ask for access, or give a folder.",
    404: "There is no such model or revision. Check the name.",
}


class Id(NamedTuple):
    """The parts of an id on the hub. `subfolder` is empty, or starts with a slash."""

    repo: str
    subfolder: str
    revision: str

    @classmethod
    def parse(cls, name: str) -> "Id":
        match = ID.fullmatch(name)
        assert match
        parts = match.groupdict(default="")
        return cls(parts["repo"], parts["before"] + parts["after"], unquote(parts["revision"]))

    def path_of(self, name: str) -> str:
        return f"{self.subfolder}/{name}".lstrip("/")


def cached(hub_id: Id, name: str) -> Path | None:
    """Returns a file if it is in the cache, without asking the hub."""
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(
        hub_id.repo, hub_id.path_of(name), revision=hub_id.revision or None
    )
    return Path(path) if isinstance(path, str) else None


def download(hub_id: Id, name: str) -> Path | None:
    """Returns a file from the cache or else from the hub, or None if the model has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    repo, name, revision = hub_id.repo, hub_id.path_of(name), hub_id.revision or None
    try:
        known = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
        if known is not None:
            return Path(known) if isinstance(known, str) else None  # Else known to be absent.
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # The HTTP client's errors have no base class in common.
        is_unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_unreachable:
            return None
        causes = (error, error.__cause__)
        no_model = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        if _status(error) == 404 and not any(isinstance(x, no_model) for x in causes):
            return None  # A mirror's 404 may not say that it is the file that is missing.
        source = f"{repo}@{revision}" if revision else repo
        raise UserError(
            f"{source} is not a local folder, and its {name} cannot be downloaded: {cause(error)}"
        ) from error


@functools.cache
def download_optional(hub_id: Id, name: str) -> Path | None:
    """Like `download`, but it goes on without the file if the hub cannot be asked."""
    from huggingface_hub import constants

    try:
        return download(hub_id, name)
    except UserError as error:
        if _status(error) != 404 and not constants.HF_HUB_OFFLINE:
            logging.getLogger(__name__).warning("Going on without %s. %s", name, error)
        return None


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error, if the server answered."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is None and error.__cause__:
        return _status(error.__cause__)
    return status


def cause(error: BaseException) -> str:
    """Returns why a download failed. `huggingface_hub` words even a refusal as an outage."""
    status = _status(error)
    if status is not None:
        return f"the server answered HTTP {status}. {_STATUS.get(status, 'Try again later.')}"
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
