"""The failed items of a corpus, a reference or results, listed until they succeed or their files are deleted."""

import os
from collections.abc import Iterable

import msgspec

from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import Source, is_local, is_named_by_path, local_path
from dask_sbc.store.folder import Folder


class WithFailures(msgspec.Struct, kw_only=True):
    """The part of a manifest that gives, by name, the cause of each failure and the URL of its source."""

    failed: dict[str, str] = {}
    failed_urls: dict[str, str] = {}

    def add_failure(self, source: Source, cause: str) -> None:
        self.forget_failure(source.name)
        self.failed[source.name] = cause
        if source.kind != "memory":
            self.failed_urls[source.name] = source.url

    def forget_failure(self, name: str) -> None:
        self.failed.pop(name, None)
        self.failed_urls.pop(name, None)

    def forget_past_failures(self, sources: Iterable[Source]) -> None:
        """Forget the failures whose files have gone, or are among `sources` under a new name."""
        listed = {source.name: source.url for source in sources}
        urls = {url for name, url in listed.items() if is_named_by_path(name, url)}
        for name in self.failed.keys() - listed.keys():
            url = self.failed_urls.get(name)
            if url and ((url in urls and is_named_by_path(name, url)) or has_gone(url)):
                self.forget_failure(name)


def has_gone(url: str) -> bool:
    """Whether a file is known to be deleted. A broken link is not, nor is a file whose folder cannot be read."""
    if is_local(url) and os.path.islink(local_path(url)):
        return False
    exists = attempt(Folder(url).exists)
    return not (isinstance(exists, SbcError) or exists)
