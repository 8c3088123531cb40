"""Keeping the pictures of an earlier report that cannot be made again, because a source or the reference has gone."""

from dask_sbc.report.site import Json


def with_earlier_pictures(view: Json, earlier: Json) -> tuple[Json, bool]:
    """Fill the gaps of an item's view from its earlier one. Also say whether that has left nothing missing.

    Earlier moments that the view no longer has, as after a change of threshold, go under its key "earlier".
    """
    if earlier.get("digest", view["digest"]) != view["digest"]:
        return view, False
    is_same_result = earlier.get("result", view["result"]) == view["result"]
    left = {_place(moment): moment for moment in (*earlier.get("earlier", ()), *earlier.get("moments", ()))}
    is_whole = is_same_result and not earlier["notes"]
    for moment in view["moments"]:
        if (old := left.get(_place(moment))) is None:
            is_whole = False
            continue
        if "overlay" not in moment and "overlay" in old:
            moment |= {name: old[name] for name in ("query", "overlay", "clip") if name in old} | {"kept": True}
        for name, fullness in ("closest", _closeness), ("rebuilt", _pictured_pieces):
            if is_same_result and name in old and (name not in moment or fullness(old[name]) > fullness(moment[name])):
                moment[name] = old[name]
    for moment in view["moments"]:
        if is_same_result or moment.get("kept"):
            left.pop(_place(moment), None)
    view["earlier"] = [moment | {"kept": True} for moment in left.values() if "query" in moment]
    if "timeline" in view and not view["strip"]:
        view["strip"] = earlier.get("strip", [])
    return view, is_whole


def _place(moment: Json) -> tuple[float | None, ...]:
    return moment["seconds"], *moment["box"]


def _closeness(closest: Json) -> int:
    """To have a picture counts for more than to have been searched for."""
    return 2 * ("picture" in closest) + int(closest["searched"])


def _pictured_pieces(rebuilt: Json) -> int:
    return sum("picture" in piece for piece in rebuilt["pieces"].values())
