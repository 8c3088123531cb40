"""Labels as people save them, and the items that they are taken to mean."""

import numpy as np
import pandas as pd
import pytest

from dask_sbc import SbcError
from dask_sbc.flows.labels import folder_labels, given_labels, item_kind

URLS = {name: f"/data/line 1/{name}" for name in ("good/001.png", "crack/001.png", "crack/Tür 2.png", "=3.png")}
PLAIN = "item,label\ngood/001.png,good\ncrack/Tür 2.png,bad\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return given_labels(tmp_path / "labels.csv", URLS)

    return read


def are_good(rows):
    return {name: item_kind(its) == "good" for name, its in rows.items()}


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", ";").encode("cp1252"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r").replace(",", " , "),
        "Part, as inspected\n\n" + PLAIN + ",\n" + PLAIN,
        PLAIN.replace("\n", ",,\n").replace("label", "Label 1"),
        'ID,File Name,Note,Is Defective\n1,good\\001.PNG,"a, b",FALSE\n2,Tu\u0308r 2,,TRUE\n3,=3.png,,\n',
        "image;OK\nline 1/good/001.png;1,0\n/data/line 1/crack/Tür 2.png;0,0\n",
        ",path,label,night\n0,line 1\\good\\001.png,0.0E+00,1\n1,crack\\Tür 2.png,1,0\n",
        "item,label,checked\ngood/001.png,good,✓\ncrack/Tür 2.png,bad,✗\n",
        "item,status,score,flagged,start_time,label\ngood/001.png,ok,3,False,,good\ncrack/Tür 2.png,ok,9,True,,bad\n",
        "file,result\ngood/001,Pass\ncrack/Tür 2,NOK\n",
    ],
)
def test_the_same_labels_in_other_forms(read, content):
    assert are_good(read(content)) == {"good/001.png": True, "crack/Tür 2.png": False}


def test_labels_from_python():
    labels = {"good/001.png": np.False_, "=3.png": 1}
    table = pd.DataFrame({"item": list(labels), "label": [0, 1]})
    for form in labels, pd.Series(labels), table, table.set_index("item"):
        assert are_good(given_labels(form, URLS)) == {"good/001.png": True, "=3.png": False}


def test_a_name_as_the_summary_writes_it(read):
    assert are_good(read("item,status,label\n'=3.png,ok,scratch\n")) == {"=3.png": False}


def test_a_namesake_in_another_folder_is_not_taken_for_the_item(read, caplog):
    assert are_good(read("item,label\nline 1/=3.png,good\nline 2/=3.png,bad\n")) == {"=3.png": True}
    assert "no item matches 1 name: line 2/=3.png" in caplog.text


@pytest.mark.parametrize(
    "columns, cells, span",
    [
        ("Start Frame;End Frame", "3.0;1200", ("frames", 3, 1200)),
        ("start_seconds;end_seconds", "1,5;1:01:15.5", ("seconds", 1.5, 3675.5)),
        ("frame;label", "7;1", ("frames", 7, 7)),
    ],
)
def test_spans(read, columns, cells, span):
    assert [(row.kind, row.span) for row in read(f"clip;{columns}\n=3.png;{cells}\n")["=3.png"]] == [
        ("anomalous", span)
    ]


def test_spans_below_merged_cells_belong_to_the_item_and_label_above(read):
    rows = read("clip,label,start_frame,end_frame\n=3.png,bag,3,5\n,,7,25\n,ignore,26,27\n,,29,30\ngood/001.png,ok,,\n")
    spans = [(row.kind, *row.span[1:]) for row in rows["=3.png"]]
    assert spans == [("bag", 3, 5), ("bag", 7, 25), ("ignore", 26, 27), ("ignore", 29, 30)]
    assert are_good(rows) == {"=3.png": False, "good/001.png": True}


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "has no header"),
        (b"PK\x03\x04\x14\0\0\0\x08\0", "no text"),
        ("item,label\n", "holds no labels"),
        ("a,b,c\n1,2,3\n", "no header"),
        ("item,who,when\n=3.png,a,b\n", "no header with the columns item and label"),
        ("=3.png,good\n", "no header"),
        ("item,label\n=3.png,good\n,bad\n", "line 3: names no item"),
        ("clip,start_frame,end_frame\n,3,5\n", "line 2: names no item"),
        ("clip,start_frame,end_frame\n=3.png,3,5,7,25\n", "line 2: has more cells than the header"),
        ("clip,start_frame,end_frame,,\n=3.png,3,5,7,25\n", "line 2: has more cells than the header"),
        ("clip,start_frame,end_frame,start_frame_2,end_frame_2\n=3.png,3,5,7,25\n", "two columns startframe"),
        ("item,label\ngood/001.png,✓\n=3.png,✗\n", "line 2: '✓' may mean good or bad"),
        ("filename, defect, good, scratch\n=3.png, 0, 0, 1\n", "may hold the labels: defect, good"),
        ("filename,defect,scratch\n=3.png,0,1\ngood/001.png,0,0\n", "may hold the labels: defect, scratch"),
        ("item,class\n=3.png,2\n", "'2' may mean good or bad"),
        ("path,label\nC:\\old\\good\\001.png,0\n", "no label matches an item"),
        ("item;start_frame;end_frame\n=3.png;5;1,200\n", "'1,200' is no clear frame number"),
        ("item,label,label\n=3.png,0,1\n", "two columns label"),
        ("item,label\nother.png,0\n", "no label matches an item: it names 'other.png'"),
        ("item,label\n001.png,0\n", "line 2: '001.png' may be crack/001.png, good/001.png"),
        ("item,label\n=3.png,-1\n", "line 2: '-1' may mean good or bad"),
        ("item,label\n=3.png,0.7\n", "'0.7' may mean good or bad"),
        ("item,result\n=3.png,1\n", "'1' may mean good or bad"),
        ("item,label\n=3.png,0\ngood/001.png,1\ncrack/001.png,o\n", "line 4: 'o' is no clear label"),
        ("item,label\n=3.png,0\n=3.png,1\n", "line 2: '=3.png' is good here, and anomalous at .* line 3"),
        ("item,label,start,end\n=3.png,bad,0,1\n", "start_frame and end_frame, or start_seconds"),
        ("item,start_frame,end_frame\n=3.png,5,4\n", "ends at 4, before it starts at 5"),
        ("item,start_frame,end_frame\n=3.png,5,1.000\n", "'1.000' is no clear frame number"),
        ("item;start_seconds;end_seconds\n=3.png;0;1,234\n", "'1,234' is no clear time"),
    ],
)
def test_what_is_unclear_is_refused(read, content, message):
    with pytest.raises(SbcError, match=message):
        are_good(read(content))


def test_the_usual_folders():
    assert are_good(folder_labels(URLS)) == {"good/001.png": True, "crack/001.png": False, "crack/Tür 2.png": False}
    assert are_good(folder_labels({"a.png": "/x/OK/a.png", "b.png": "/x/NG/b.png"})) == {"a.png": True, "b.png": False}
    assert folder_labels({"monday/a.png": "/good/monday/a.png"}) == {}
