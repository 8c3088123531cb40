"""Weizmann actions: 9 people, 10 actions, 180 x 144. Gorelick, Blank, Shechtman, Irani and Basri, "Actions as
Space-Time Shapes" (https://www.wisdom.weizmann.ac.il/~vision/SpaceTimeActions.html).

Layout: weizmann/clips/PERSON_ACTION.avi.

Unusual action: fit with `--mirror` the walk and run clips of five people, and score the other four people's 40
clips. Frames of walk and run are normal. The figure is the AUROC of `frame_scores`, pooled.

Action retrieval: fit all 90 with `--mirror`, rank all 90 with `--top 20`, and take each query's best match by
another person. The figure is the count of matches with the same action.
"""

from pathlib import Path

import av
import numpy as np

from datasets.umn import Footage

_KNOWN_PEOPLE = ("daria", "denis", "eli", "ido", "ira")
_USUAL_ACTIONS = ("walk", "run")


def clips(data: Path) -> list[Path]:
    return sorted((data / "weizmann/clips").glob("*.avi"))


def person_and_action(name: str) -> tuple[str, str]:
    person, action = Path(name).stem.split("_")
    return person, action if action.startswith("wave") else action.rstrip("12")


def unusual_action(data: Path) -> Footage:
    reference, queries, labels = [], [], {}
    for path in clips(data):
        person, action = person_and_action(path.name)
        if person not in _KNOWN_PEOPLE:
            queries.append(path)
            with av.open(path) as container:
                labels[path.name] = np.full(
                    sum(1 for _ in container.decode(video=0)), int(action not in _USUAL_ACTIONS)
                )
        elif action in _USUAL_ACTIONS:
            reference.append(path)
    return Footage(reference, queries, labels, mirror=True)
