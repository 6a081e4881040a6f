import pytest

from omnistvg_jax import cli
from omnistvg_jax.formats import annotations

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
    [found] = annotations.read_groundings(tmp_path / "set/annos/train.json").values()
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
    [found] = annotations.read_groundings(tmp_path / "set/annos/train.json").values()
    assert [tube.position_id for tube in found.tubes] == [4]


ONE = "video,sentence\ntest-00000.mp4,a man and a dog"


@pytest.mark.parametrize(
    ("tracks", "words", "box", "message"),
    [
        ("1,1,5,5,9,9,1,1.25,2.5,0\n2,1,5,5,9,9,1,2.0,2.6,0", [1], [5, 5, 14, 14], "world"),
        ("1,1,5,5,9,9,0.9,2,-1,-1", [4], [5, 5, 14, 14], ""),
        ("1,1,5,5,9,9,1,0,1\n1,2,5,5,9,9,1,1,1", [1, 4], [5, 5, 14, 14], "counted from 0"),
        ("frame,id,x1,y1,x2,y2\n1,1,5,5,9,9", [1], [5, 5, 9, 9], "two corners"),
        ("Frame;ID;cx;cy;w;h\n1;1;5;5;4;2", [1], [3, 4, 7, 6], "centre"),
        ("Boxes for each id and frame of it\n1,1,5,5,9,9", [1], [5, 5, 14, 14], ""),
        ("1,1,-3,5,9,9", [1], [0, 5, 6, 14], "by up to 3 px"),
        ("1,1,5,5,9,9,1\n2,1,5,5,9,9,0", [1], [5, 5, 14, 14], "left out 1 boxes"),
    ],
    ids=range(8),
)
def test_other_tools_tracks(convert, tmp_path, capsys, tracks, words, box, message):
    assert convert(ONE, tracks) == 0
    [found] = annotations.read_groundings(tmp_path / "set/annos/train.json").values()
    assert [tube.position_id for tube in found.tubes] == words
    assert found.tubes[0].boxes_xyxy[0].tolist() == box
    said = capsys.readouterr().err
    assert message in said and bool(message) == bool(said)


@pytest.mark.parametrize(
    ("table", "tracks", "message"),
    [
        (ONE, "1,-1,5,5,9,9\n1,-1,6,6,9,9", "tracks in CVAT"),
        (ONE, "1,1,900,500,90,90", "far outside"),
        (ONE, "id,frame,x,y,w,h\n1,2,5,5,9,9", "'id' in column 1"),
        (ONE, "-1,1,5,5,9,9\n1,1,5,5,9,9", "'frame' must be at least 1"),
        ('video,sentence\ntest-00000.mp4,"a man\ntest-00001.mp4,a dog', TRACKS, "line 2 opens a"),
        ('video,sentence\ntest-00000.mp4,"a man\ntest-00001.mp4,a dog"', TRACKS, "line 2 opens a"),
        ("video,sentence,start_frame\ntest-00000.mp4,a man,2", TRACKS, "Call it 'st_frame'"),
        (f"video,sentence\n{'a' * 300},a man", TRACKS, "is missing"),
    ],
    ids=range(8),
)
def test_what_would_be_misread_is_refused(convert, capsys, table, tracks, message):
    assert convert(table, tracks) == 1 and message in capsys.readouterr().err


def test_a_line_break_in_a_cell_and_a_column_of_notes_are_read(convert, capsys):
    assert convert('video,sentence,notes\ntest-00000.mp4,"a man,\nand a dog",blurred') == 0
    assert "'notes' is not read" in capsys.readouterr().err
