"""The six cameras: their normal footage, and the incidents that make sense on each.

A model chose the places, sizes and speeds, from pictures of the footage and maps of where things move in it.
"""

from pathlib import Path
from typing import NamedTuple

from datasets.staging.clips import Stretch
from datasets.staging.figures import bag, boat, crate, lying, moving, standing, van
from datasets.staging.incidents import Crosses, Incident, Setting, Stays, Taken


class Camera(NamedTuple):
    """A camera whose view turns to the right (1) or left (-1), and so leaves out the footage on that side.

    A `fixture` is put into all footage of a scene that has nothing of its own to take away, except for `taken`.
    """

    reference: list[Stretch]
    query: Stretch
    fps: int
    setting: Setting
    incidents: dict[str, Incident]
    turns: int = 1
    fixture: Stays | None = None


def lawn(data: Path) -> Camera:
    """UMN scene 1. People stroll in the upper half."""
    incidents = {
        "left": Stays(bag(), (28, 112)),
        "lying": Stays(lying(data, "denis", 82), (160, 150)),
        "standing": Stays(standing(data, "lena"), (110, 192)),
        "fast": Crosses(moving(data, "moshe", "run"), (-25, 102), (345, 96), 1.8),
        "astray": Crosses(moving(data, "denis", "walk"), (-20, 196), (345, 196), 0.55, delay=1),
        "vehicle": Crosses(van(), (420, 190), (-100, 190), 3.5),
    }
    reference, query = Stretch("umn/scene1/reference/take1.mp4"), Stretch("umn/scene1/query/take2.mp4", 0, 360)
    return Camera([reference], query, 30, Setting((45, 42), (105, 52)), incidents, 1, Stays(crate(), (235, 150)))


def road(data: Path) -> Camera:
    """Cars come down two lanes, and nobody is on foot."""
    incidents = {
        "left": Stays(crate(), (243, 205), behind=True),
        "lying": Stays(lying(data, "denis", -52).lighter(), (64, 153), behind=True),
        "standing": Stays(standing(data, "denis").lighter(), (298, 175)),
        "astray": Crosses(moving(data, "denis", "walk").lighter(), (15, 192), (170, 62), 0.6, delay=1, behind=True),
    }
    reference, query = Stretch("scenes/road/reference/normal.mp4"), Stretch("scenes/road/query/traffic.mp4", 100, 400)
    return Camera([reference], query, 25, Setting((50, 24), (225, 64)), incidents, turns=-1)


def hall(data: Path) -> Camera:
    """UMN scene 2, without the take that bears a logo. People walk and stand everywhere but at the far end."""
    incidents = {
        "left": Stays(bag(), (150, 60)),
        "taken": Taken([(59, 38), (98, 38), (96, 49), (80, 56), (63, 51)]),
        "lying": Stays(lying(data, "moshe", 85), (138, 66), behind=True),
        "standing": Stays(standing(data, "ido"), (142, 48)),
        "fast": Crosses(moving(data, "denis", "run").lighter(), (-20, 204), (215, 190), 1.8),
        "astray": Crosses(moving(data, "shahar", "walk"), (170, 46), (108, 46), 0.55),
    }
    reference = [Stretch(f"umn/scene2/reference/take{take}.mp4") for take in (2, 3)]
    query = Stretch("umn/scene2/query/take5.mp4", 0, 360)
    return Camera(reference, query, 30, Setting((110, 36), (185, 45), 0.6, grey=True), incidents)


def walkway(data: Path) -> Camera:
    """Ped2. Its normal stretches are under 10 s, so nobody can stand for that long."""
    incidents = {
        "left": Stays(bag(), (190, 196)),
        "lying": Stays(lying(data, "moshe", 85), (150, 200)),
        "fast": Crosses(moving(data, "moshe", "walk"), (-5, 175), (375, 175), 1.2, delay=1),
        "astray": Crosses(moving(data, "denis", "walk").lighter(), (110, 86), (300, 86), 0.4, delay=0),
        "vehicle": Crosses(van(), (-50, 218), (410, 200), 3),
    }
    reference = [Stretch(f"ped2/normal/{name}.mp4") for name in ("01", "02", "04", "05", "06", "07")]
    setting = Setting((120, 28), (190, 35), 0.8, grey=True)
    return Camera(
        reference,
        Stretch("ped2/normal/12.mp4"),
        10,
        setting,
        incidents,
        fixture=Stays(crate()._replace(height=0.6).lighter(), (272, 92)),
    )


def water(data: Path) -> Camera:
    """Ripples below a wooded bank."""
    incidents = {
        "left": Stays(crate(), (150, 170)),
        "astray": Crosses(moving(data, "denis", "walk").lighter(), (-5, 80), (330, 82), 0.7, delay=1),
        "vehicle": Crosses(boat(), (-100, 150), (420, 150), 3),
    }
    reference, query = Stretch("scenes/water/reference/normal.mp4"), Stretch("scenes/water/query/ripples.mp4", 20, 320)
    return Camera([reference], query, 25, Setting((80, 30), (170, 55), 0.8), incidents)


def campus(data: Path) -> Camera:
    """A few walkers by a car park. Real clouds pass, in the reference and in the query."""
    incidents = {
        "left": Stays(crate().lighter(), (150, 222)),
        "taken": Taken([(161, 145), (167, 137), (184, 137), (191, 145), (190, 158), (160, 160)]),
        "lying": Stays(lying(data, "moshe", 85), (255, 166)),
        "standing": Stays(standing(data, "denis").lighter(), (160, 226)),
        "fast": Crosses(moving(data, "moshe", "run"), (335, 235), (20, 152), 3.6),
        "astray": Crosses(moving(data, "denis", "walk").lighter(2.6), (320, 163), (245, 136), 1.1),
        "vehicle": Crosses(van(), (370, 228), (-20, 152), 6, delay=8.5),
    }
    reference = [Stretch("scenes/campus/reference/sun.mp4"), Stretch("scenes/campus/query/cloud.mp4", 0, 750)]
    query = Stretch("scenes/campus/query/cloud.mp4", 800, 1100)
    return Camera(reference, query, 25, Setting((150, 17), (212, 32), 0.65), incidents, turns=-1)
