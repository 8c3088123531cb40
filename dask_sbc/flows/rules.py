"""Reading and checking the TOML file of `--rules`."""

import io
import logging
import posixpath
import re
import tomllib
from collections.abc import Collection
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace
from PIL import Image

from dask_sbc.engine.ignoring import has_other_aspect, read_mask
from dask_sbc.errors import SbcError, blaming, listed
from dask_sbc.flows.inputs import Inputs
from dask_sbc.media.start_times import zone_named
from dask_sbc.store.folder import Folder
from dask_sbc.store.records import Settings
from dask_sbc.store.result_rows import ResultRow
from dask_sbc.store.rules import Rule, Rules

logger = logging.getLogger(__name__)
_PERIOD = re.compile(r"(\d\d?):([0-5]\d) ?[-–] ?(\d\d?):([0-5]\d)", re.ASCII)


class _RulesFile(msgspec.Struct, forbid_unknown_fields=True):
    rule: list[dict[str, Any]] = []
    time_zone: str | None = None


def read_rules(file: Folder, zone: str | None, cameras: Collection[str], results: Folder) -> Rules:
    """Read a rules file. `zone` applies if it has no `time_zone`.

    If `cameras` are given, rules may name only those, and ones whose footage has gone but that have `results`.
    """
    with blaming(file, "be read as rules", UnicodeError, tomllib.TOMLDecodeError, msgspec.ValidationError):
        written = msgspec.convert(tomllib.loads(file.read("").decode("utf-8-sig")), _RulesFile)
    rules, zone = list[Rule](), written.time_zone or zone
    if written.time_zone:
        zone_named(written.time_zone, f"{file}: time_zone")
    for number, table in enumerate(written.rule, 1):
        try:
            rules.append(rule := _rule_of(table, file.parent))
            if rule.name in (other.name for other in rules[:-1]):
                raise SbcError("an earlier rule has the same name")
            if rule.needs_clock and zone is None:
                raise SbcError('its hours need a zone; begin the file with a line such as time_zone = "Europe/Berlin"')
            if cameras and (unknown := [n for n in rule.camera if n not in cameras and n not in results.names()]):
                raise SbcError(f"there is no camera {unknown[0]!r}, only {listed(sorted(cameras), 10)}")
        except (SbcError, msgspec.ValidationError) as error:
            raise SbcError(f"{file}: rule {table.get('name', number)!r}: {str(error).replace('$.', '')}") from None
    return Rules(rules, zone)


def _rule_of(table: dict[str, Any], folder: Folder) -> Rule:
    table = table | {name: [table[name]] for name in ("camera", "hours", "days") if isinstance(table.get(name), str)}
    if sum(name in table for name in ("box", "polygon", "mask")) > 1:
        raise SbcError("has more than one area; give a box, a polygon or a mask")
    if "mask" in table:
        path = str(table["mask"])
        url = path if "://" in path else Folder.at(posixpath.join(folder.url, path)).url
        table["mask"] = read_mask(url, "the area")
    hours = table.get("hours", [])
    rule = msgspec.convert(table | {"hours": list(map(_period, hours if isinstance(hours, list) else [hours]))}, Rule)
    limits = rule.threshold or rule.min_size or rule.min_seconds or rule.movement
    if rule.mute == bool(limits):
        raise SbcError("needs either mute = true, or some of threshold, min_size, min_seconds and movement")
    if rule.box and not (rule.box[0] < rule.box[2] and rule.box[1] < rule.box[3]):
        raise SbcError("its box must be [left, top, right, bottom]")
    if rule.corners and max(map(max, rule.corners)) <= 1:
        raise SbcError("its area must be in the pixels of the footage, not in fractions")
    return rule


def _period(text: object) -> tuple[int, int]:
    if match := _PERIOD.fullmatch(str(text).strip()):
        since, until = (60 * int(match[group]) + int(match[group + 1]) for group in (1, 3))
        if since < 24 * 60 >= until != since:
            return since, until
    raise SbcError(f'its hours must be periods such as "18:00-06:00", not {str(text)!r}')


def with_resolutions(rules: Rules, stored: Rules, inputs: Inputs) -> Rules:
    """Tie each rule's pixels to a resolution, so that it still holds when the camera's changes.

    Unless the rule states one, it is that of the latest footage at the time when those pixels were first given.
    """
    latest = cache(inputs.latest_resolution)

    def tied(rule: Rule) -> Rule:
        earlier = next((one.resolution for one in stored.rules if one.in_pixels == rule.in_pixels), None)
        return replace(rule, resolution=rule.resolution or earlier or latest()) if rule.in_pixels else rule

    return Rules(list(map(tied, rules.rules)), rules.zone)


def warn_if_idle(rules: Rules, row: ResultRow, settings: Settings, said: set[str]) -> None:
    """Warn of rules that do not fit an item. `said` collects the warnings, so that each is given once."""
    for rule in rules.rules:
        item, doubt = row.item, None
        if rule.needs_clock and row.start_time is None:
            doubt = "has hours, and does not hold for items without a clock time; give --name-time"
        elif rule.movement and not settings.is_observed:
            doubt = "asks for movement, which needs a fitted reference of video"
        elif rule.mask and has_other_aspect(Image.open(io.BytesIO(rule.mask)).size[::-1], item.size):
            doubt = f"has a mask that is stretched to fit {item.size[1]}x{item.size[0]} pixels"
        elif not rule.cells(item, settings).any():
            doubt = f"covers nothing of {item.size[1]}x{item.size[0]} pixels"
        elif rule.in_pixels and rule.resolution not in (None, item.size[::-1]):
            doubt = "is scaled from {}x{} to {}x{} pixels".format(*rule.resolution or (), *item.size[::-1])
            doubt += "; if it was drawn at another size, give it as resolution = [WIDTH, HEIGHT]"
        if doubt and (warning := f"the rule {rule.name!r} {doubt}") not in said:
            said.add(warning)
            logger.warning("%s", warning)
