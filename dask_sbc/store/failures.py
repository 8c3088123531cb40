"""The failed items of a corpus, a reference or results, which are kept for as long as their files are."""

import os
from collections.abc import Iterable

import msgspec

from dask_sbc.errors import SbcError, attempt
from dask_sbc.media.source import Source, is_local, is_named_by_path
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
            url = self.url_of_failure(name)
            if url and ((url in urls and is_named_by_path(name, url)) or has_gone(url)):
                self.forget_failure(name)

    def url_of_failure(self, name: str) -> str | None:
        if name in self.failed_urls:
            return self.failed_urls[name]
        folder, found, _ = self.failed[name].partition(f"/{name}: ")  # release 0.1 has the URL only in the cause
        return f"{folder}/{name}" if found else None


def has_gone(url: str) -> bool:
    """A link without a target has not gone, nor has what cannot be looked for."""
    if is_local(url) and os.path.islink(url):
        return False
    exists = attempt(Folder(url).exists)
    return not (isinstance(exists, SbcError) or exists)
