"""A recording's wall-clock start, from its metadata or its file name. Times without a zone are ignored."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from PIL import ExifTags, Image

from dask_sbc.errors import SbcError, counted
from dask_sbc.media.source import Source, written_at

logger = logging.getLogger(__name__)
_YEARS = range(1971, 3000)  # a clock that was never set gives 1904 or 1970
_FIELDS = {
    **dict.fromkeys(["%y", "%m", "%d", "%H", "%M", "%S"], r"\d\d"),
    "%Y": r"\d{4}",
    "%f": r"\d{1,6}",
    "%z": r"(?:Z|[+-]\d\d:?\d\d)",
    "%s": r"\d{9,10}",
}
_DATE_AND_HOUR = {"%Y", "%m", "%d", "%H"}


def video_start(tags: Mapping[str, str]) -> datetime | None:
    """The start in a container's tags. Apple's tag comes first, since it survives editing."""
    return _parse_zoned(tags.get("com.apple.quicktime.creationdate", "")) or _parse_zoned(tags.get("creation_time", ""))


def image_start(image: Image.Image) -> datetime | None:
    """The capture time in EXIF, which writes a date as 2026:03:01."""
    with suppress(Exception):  # damaged tags have errors of many kinds, and the picture may be whole
        tags = Image.Image.getexif(image).get_ifd(ExifTags.IFD.Exif)  # a PNG's own method would decode it
        text = tags[ExifTags.Base.DateTimeOriginal] + tags[ExifTags.Base.OffsetTimeOriginal]
        return _parse_zoned(text.replace(":", "-", 2))
    return None


def _parse_zoned(text: str) -> datetime | None:
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        if time.tzinfo is not None and time.year in _YEARS:
            return time.astimezone(UTC)
    return None


def zone_named(name: str, label: str = "--time-zone") -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(str(name))
    except (KeyError, ValueError, OSError):
        raise SbcError(f"{label} must be a known zone, such as UTC or Europe/Berlin, not {name!r}") from None


class NameTime:
    """Parses the time in file names, by a pattern such as "%Y%m%d-%H%M%S" and a zone such as "Europe/Berlin"."""

    def __init__(self, pattern: str, zone: str | None) -> None:
        parts = re.findall(r"%.?|[^%]+", str(pattern), re.DOTALL)
        fields = {part.replace("%y", "%Y") for part in parts if part.startswith("%")}
        if not fields <= _FIELDS.keys():
            raise SbcError(f"--name-time may hold only the fields {' '.join(sorted(_FIELDS))}, not {pattern!r}")
        if not (fields == {"%s"} or (fields >= _DATE_AND_HOUR and "%s" not in fields)):
            raise SbcError(f"--name-time needs a date and an hour, as in %Y%m%d-%H%M%S, or %s alone; not {pattern!r}")
        if zone is None and not {"%z", "%s"} & fields:
            raise SbcError("--name-time needs --time-zone, such as UTC or Europe/Berlin, for the clock in the names")
        self._zone = zone_named(zone or "UTC")
        self._fields = [part for part in parts if part in _FIELDS]
        expression = "".join(f"({_FIELDS[part]})" if part in _FIELDS else re.escape(part) for part in parts)
        # The numbers must not be parts of longer ones.
        before, after = r"(?<!\d)" * (parts[0] in _FIELDS), r"(?!\d)" * (parts[-1] in _FIELDS)
        self._expression = re.compile(before + expression + after, re.ASCII)

    @classmethod
    def of(cls, pattern: str | None, zone: str | None) -> "NameTime | None":
        """From the options --name-time and --time-zone, which may both be left out."""
        if zone is not None:
            zone_named(zone)
        return None if pattern is None else cls(pattern, zone)

    def read_all(self, sources: Iterable[Source]) -> dict[str, datetime]:
        """By name, the start times of the sources that have one. The others are warned of."""
        times = {source.name: self.read(source) for source in sources}
        if undated := [name for name, time in times.items() if time is None]:
            count = counted(len(undated), "name")
            logger.warning("--name-time gives no clear time for %s, such as %s", count, undated[0])
        return {name: time for name, time in times.items() if time}

    def read(self, source: Source) -> datetime | None:
        """The start time in UTC. None if the name has none, or daylight saving skips its hour.

        Where a time or a field occurs twice, the file's name wins over its folders, and then the first over the
        second, since recorders write the start before the end.
        """

        def precedence(place: int) -> tuple[int, int]:
            return -source.name.count("/", 0, place), place

        for match in sorted(self._expression.finditer(source.name), key=lambda match: precedence(match.end() - 1)):
            texts: dict[str, tuple[str, str]] = {}
            for group, field in sorted(enumerate(self._fields, 1), key=lambda pair: precedence(match.start(pair[0]))):
                texts.setdefault(field.replace("%y", "%Y"), (match[group], field))
            with suppress(ValueError):
                if "%s" in texts:
                    return datetime.fromtimestamp(int(texts["%s"][0]), UTC)
                time = datetime.strptime(*map(" ".join, zip(*texts.values(), strict=True)))
                time = time.replace(tzinfo=time.tzinfo or self._zone)
                if time.year in _YEARS:
                    return _in_utc(time, source.url)
        return None


def _in_utc(time: datetime, url: str) -> datetime | None:
    """Of an hour that comes twice, the second is meant if the file was last written soon after that one."""
    first, second = (time.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
    if first < second and (written := written_at(url)) and second <= written < second + (second - first):
        return second
    return first if first <= second else None
