import zipfile

import numpy as np
import pytest

from omnistvg_jax import cli, score
from omnistvg_jax.formats import annotations, mot
from omnistvg_jax.formats.grounding import Grounding, Tube

TRACKS = "1,7,10,10,20,30,1,2,1\n3,7,14,10,20,30,1,2,1\n2,9,-5,0,20,20,1,1,1\n2,4,0,0,9,9,0,1,1\n"


@pytest.fixture
def convert(shapes, tmp_path):
    def run(table, tracks=TRACKS):
        (tmp_path / "s.csv").write_bytes(table.encode())
        (tmp_path / "test-00000.txt").write_bytes(tracks.encode())
        flags = f"--videos={shapes / 'videos'}", f"--tracks={tmp_path}"
        return cli.main(["convert", str(tmp_path / "s.csv"), str(tmp_path / "set"), *flags])

    return run


@pytest.mark.parametrize(
    "table",
    [
        'video,sentence\ntest-00000.mp4,"A café owner, happy, feeds a dog"\n',
        "\ufeffMy clips;;\r\n\r\n Sentence ;VIDEO;\r\n;;\r\n"
        "A café owner, happy, feeds a dog;test-00000.mp4;\r\n",
        "video\tcaption\tlabels\tst_frame\n"
        "test-00000.mp4\tA café owner, happy, feeds a dog\tOwner; dog\t1.0",
    ],
    ids=["plain", "spreadsheet", "labels"],
)
def test_tracks_become_tubes_of_their_words(convert, tmp_path, table):
    assert convert(table) == 0
    [found] = annotations.read_annotations(tmp_path / "set/annos/train.json").values()
    dog, owner = found.tubes
    assert (found.start, found.end, dog.position_id, owner.position_id) == (0, 3, 6, 2)
    assert dog.boxes_xyxy[1].tolist() == [12, 10, 32, 40] and owner.boxes_xyxy.tolist() == [
        [0, 0, 15, 20]
    ]
    assert cli.main(["check", str(tmp_path / "set")]) == 0


@pytest.mark.parametrize(
    ("table", "tracks", "message"),
    [
        ("video,sentence\ntest-00000.mp4,a man, a dog", TRACKS, "Put quotes around"),
        ("name,text\n", TRACKS, "needs a header"),
        ("video,sentence\ntest-00000.mp4,a man", TRACKS, "class 2, but 1 objects"),
        ("video,sentence\ntest-00000.mp4,a man", "1,1,0,0,5\n", "line 1: expected frame"),
        ("video,sentence\ntest-00000.mp4,a man", "900,1,0,0,5,5\n", "ends at frame 900"),
    ],
    ids=range(5),
)
def test_what_is_ambiguous_is_named_and_nothing_is_written(
    convert, tmp_path, capsys, table, tracks, message
):
    assert convert(table, tracks) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "set").exists()


@pytest.mark.parametrize(
    "sentence",
    ["a camera films a man and a dog", "a man at the screen feeds a dog and holds a camera"],
)
def test_classes_that_the_release_counted_otherwise_need_labels(convert, capsys, sentence):
    """It left out cameras and screens, so its classes 1 and 2 were the man and the dog."""
    assert convert(f"video,sentence\ntest-00000.mp4,{sentence}") == 1
    assert "could mean several words" in capsys.readouterr().err
    assert convert(f"video,sentence,labels\ntest-00000.mp4,{sentence},man; dog") == 0


def test_an_empty_cell_does_not_shift_the_class(convert, tmp_path):
    assert convert("video,sentence\ntest-00000.mp4,a man and a dog", "1,1,0,0,5,5,,2\n") == 0
    [found] = annotations.read_annotations(tmp_path / "set/annos/train.json").values()
    assert [tube.position_id for tube in found.tubes] == [4]


ONE = "video,sentence\ntest-00000.mp4,a man"
TWO = f"{ONE} and a dog"


@pytest.mark.parametrize(
    ("tracks", "words", "box", "message"),
    [
        ("1,1,5,5,9,9,1,1.25,2.5,0\n2,1,5,5,9,9,1,2.0,2.6,0", [1], [5, 5, 14, 14], "world"),
        ("1,1,5,5,9,9,0.9,2,-1,-1", [4], [5, 5, 14, 14], ""),
        ("1,1,5,5,9,9,1,0,1\n1,2,5,5,9,9,1,1,1", [1, 4], [5, 5, 14, 14], "counted from 0"),
        ("frame,id,x1,y1,x2,y2\n1,1,5,5,9,9", [1], [5, 5, 9, 9], ""),
        ("Frame;ID;cx;cy;w;h\n1;1;5;5;4;2", [1], [3, 4, 7, 6], ""),
        ("Boxes for each id and frame of it\n1,1,5,5,9,9", [1], [5, 5, 14, 14], ""),
        ("1,1,-3,5,9,9", [1], [0, 5, 6, 14], "by up to 3 px"),
        ("1,1,5,5,9,9,1\n2,1,5,5,9,9,0", [1], [5, 5, 14, 14], "left out 1 boxes"),
    ],
    ids=range(8),
)
def test_other_tools_tracks(convert, tmp_path, capsys, tracks, words, box, message):
    assert convert(ONE if words == [1] else TWO, tracks) == 0
    [found] = annotations.read_annotations(tmp_path / "set/annos/train.json").values()
    assert [tube.position_id for tube in found.tubes] == words
    assert found.tubes[0].boxes_xyxy[0].tolist() == box
    said = capsys.readouterr().err
    assert message in said and bool(message) == bool(said)


@pytest.mark.parametrize(
    ("table", "tracks", "message"),
    [
        (ONE, "1,-1,5,5,9,9\n1,-1,6,6,9,9", "tracks in CVAT"),
        (ONE, "1,1,900,500,90,90", "far outside"),
        (ONE, "id,frame,a,b,w,h\n1,2,5,5,9,9", "does not say where"),
        (TWO, "1,1,5,5,9,9,0.9,-1,-1,-1\n1,2,5,5,9,9,0.9,-1,-1,-1", "such as '1=man; 2=dog'"),
        (TWO, "frame,id,x,y,w,h,conf,occluded\n1,1,5,5,9,9,1,1", "has no class"),
        (ONE, "-1,1,5,5,9,9\n1,1,5,5,9,9", "'frame' must be at least 1"),
        ('video,sentence\ntest-00000.mp4,"a man\ntest-00001.mp4,a dog', TRACKS, "line 2 opens a"),
        ('video,sentence\ntest-00000.mp4,"a man\ntest-00001.mp4,a dog"', TRACKS, "line 2 opens a"),
        ("video,sentence,start_frame\ntest-00000.mp4,a man,2", TRACKS, "Call it 'st_frame'"),
        (f"video,sentence\n{'a' * 300},a man", TRACKS, "is missing"),
    ],
    ids=range(10),
)
def test_what_would_be_misread_is_refused(convert, capsys, table, tracks, message):
    assert convert(table, tracks) == 1 and message in capsys.readouterr().err


def test_a_line_break_in_a_cell_and_a_column_of_notes_are_read(convert, capsys):
    assert convert('video,sentence,notes\ntest-00000.mp4,"a man,\nand a dog",blurred') == 0
    assert "'notes' is not read" in capsys.readouterr().err


def tubes(folder):
    [found] = annotations.read_annotations(folder / "set/annos/train.json").values()
    return found.tubes


@pytest.mark.parametrize(
    "header",
    [
        "frame,id,x,y,w,h,class",
        "frame,id,x,y,w,h,from0,conf",
        "frame,id,x,y,height,width,label",
        "frame_id,track_id,x0,y0,x1,y1,class",
        "track_id,frame_id,x,y,w,h,conf,class",
        "frame,id,xmin,xmax,ymin,ymax,class",
        "class,conf,object_id,frame,cx,cy,w,h,occluded",
    ],
)
def test_a_header_says_what_each_column_is(convert, tmp_path, header):
    def line(frame, track):
        x = 10 * track + frame
        values = {
            "frame frame_id": frame,
            "id track_id object_id": track,
            "x x0 xmin": x,
            "y y0 ymin": 20,
            "w width": 40,
            "h height": 100,
            "x1 xmax": x + 40,
            "y1 ymax cy": 70 if "cy" in header else 120,
            "cx": x + 20,
            "class": track,
            "from0": track - 1,
            "label": ["man", "dog"][track - 1],
            "conf occluded": 0.5,
        }
        cells = {name: value for names, value in values.items() for name in names.split()}
        return ",".join(str(cells[name]) for name in header.split(","))

    lines = [line(frame, track) for frame in (1, 2, 3) for track in (1, 2)]
    assert convert(TWO, "\n".join([header.replace("from0", "class"), *lines])) == 0
    found = [(t.position_id, t.start, t.end, t.boxes_xyxy[0].tolist()) for t in tubes(tmp_path)]
    assert found == [(1, 0, 3, [11, 20, 51, 120]), (4, 0, 3, [21, 20, 61, 120])]


def test_tracks_with_no_class_get_their_words_by_id(convert, tmp_path):
    table = "video,sentence,labels\ntest-00000.mp4,a man and a dog,9=man; 7=dog"
    assert convert(table, "1,7,5,5,9,9,0.9,-1,-1,-1\n1,9,5,5,9,9,0.9,-1,-1,-1") == 0
    assert [tube.position_id for tube in tubes(tmp_path)] == [4, 1]


def test_a_draft_is_not_taken_for_its_correction(convert, tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "test-00000.zip", "w") as archive:
        archive.writestr("unpacked/gt/gt.txt", "1,1,5,5,9,9,1,1,1")
        archive.writestr("unpacked/gt/labels.txt", "dog\nman\n")
        archive.extractall(tmp_path)
    assert convert(TWO) == 1
    assert "both test-00000.txt and test-00000.zip" in capsys.readouterr().err
    rows = (
        f"./test-00000.mp4,a man and a dog,{n}" for n in ("test-00000.zip", "unpacked/gt/gt.txt")
    )
    assert convert("\n".join(["video,sentence,tracks", *rows])) == 0
    found = annotations.read_annotations(tmp_path / "set/annos/train.json")
    assert {key: own.tubes[0].position_id for key, own in found.items()} == {
        "test-00000.mp4": 4,
        "test-00000.mp4#2": 4,
    }


@pytest.mark.parametrize(
    ("frames", "unused", "away"),
    [
        ([1, 2, 3, 7, 8], [], [3, 4, 5]),
        ([1, 4, 7, 16], [], list(range(7, 15))),  # Every third frame is labelled.
        ([1, 3], [2], [1]),
    ],
)
def test_an_object_has_no_box_while_it_is_away(convert, tmp_path, frames, unused, away):
    lines = [f"{frame},1,5,5,9,9,{int(frame in frames)}" for frame in frames + unused]
    assert convert(ONE, "\n".join(lines)) == 0
    assert np.flatnonzero(~tubes(tmp_path)[0].present).tolist() == away
    path = tmp_path / "set/annos/train.json"
    assert score(path, path)["all"]["m_vIoU"] == pytest.approx(
        100 * (1 - len(away) / frames[-1]), abs=0.01
    )


def test_a_repeated_noun_has_labels_of_its_own_in_any_order(convert, tmp_path):
    sentence, box = "a Dog chases another dog", np.array([[5.0, 5, 9, 9]])
    drafted = Grounding(sentence, tubes=(Tube(1, 0, box), Tube(4, 0, box + 1)))
    mot.write(tmp_path / "a.zip", drafted, [1, 4])
    assert mot.read(tmp_path / "a.zip")[1] == ["Dog", "dog_2"]
    table = f"video,sentence,tracks,labels\ntest-00000.mp4,{sentence},a.zip,dog_2; Dog"
    assert convert(table) == 0 and [tube.position_id for tube in tubes(tmp_path)] == [4, 1]
