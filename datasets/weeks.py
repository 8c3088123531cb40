"""Public webcams for 19 to 30 days, with a frame every 10 to 30 minutes, and 108 minutes of a tunnel's yard.

The river is by the Keihin River Office, MLIT Japan, the building site by an OxBlue camera, the lake by Hotel Villa
Clara, and the tunnel from CDnet 2014. The days below are model-labelled.

Layout: weeks/{river,building_site,lake,tunnel}/%Y%m%d-%H%M%S.mp4. The tunnel follows incidents/tunnel/reference.

Protocols. River: fit until 18 October without two of its three tent days, and score the rest. Building site: fit seven
files, and score the others one by one with `--learn`. Tunnel: a van and a car leave, and the van returns.
"""

from pathlib import Path

CLOCK = {"name_time": "%Y%m%d-%H%M%S", "time_zone": "UTC"}
TENT_DAY_IN_REFERENCE, BLACK_FRAME_DAY = "20221008", "20221028"
TENT_DAYS = "20221019", "20221022", "20221026", "20221030", "20221102"
CABINS_GO = "20230621"
SITE_REFERENCE_FILES = 7
VAN_LEAVES, VAN_RETURNS = "165129", "172154"  # the times in their files' names


def files(data: Path, camera: str) -> list[Path]:
    return sorted((data / "weeks" / camera).glob("*.mp4"))


def river(data: Path) -> tuple[list[Path], list[Path]]:
    """The reference and the queries."""
    days = [path for path in files(data, "river") if path.name[:8] not in ("20221012", "20221016")]
    return [path for path in days if path.name < TENT_DAYS[0]], [path for path in days if path.name > TENT_DAYS[0]]
