import os
import signal
from pathlib import Path

import pandas as pd
import pytest

from fastai_varlen.all import WindowDataLoaders, read_events, write_events
from tests.audio.sounds import ramp
from tests.audio.test_events import SPANS, scores

ODD_LABELS = ["007", "NA", "=1+1", "-2", "@home", '"owl', "+a", "it's", "$x^$", "Grünspecht, 鶯"]
TIMES = "Begin Time (s)\tEnd Time (s)"
both_formats = pytest.mark.parametrize("format", ["raven", "audacity"])


def read(text, name="t.txt", **kwargs):
    Path(name).write_bytes(text.encode(kwargs.get("encoding", "utf-8")))
    return read_events(name, **kwargs)


def places(events):
    return [(Path(path).name, start, end) for path, start, end in events[["path", "start_secs", "end_secs"]].values]


@pytest.mark.parametrize("format", ["raven", "audacity"])
def test_written_events_come_back_as_training_labels(format):
    files = [ramp("x/a.wav", 1000), ramp("y/a.wav", 1000)]
    events = scores(label=ODD_LABELS, path=[files[at // 5] for at in range(10)], score=0.5)
    written = write_events(events, "all.txt" if format == "raven" else "tracks/", format)
    cells = [cell for file in written for line in file.read_text("utf-8").splitlines() for cell in line.split("\t")]
    assert not any(cell.startswith(("=", "@", '"')) for cell in cells)
    back = pd.concat(map(read_events, written, files if format == "audacity" else [None]))
    assert back.label.tolist() == ODD_LABELS and back.end_secs.tolist() == events.end_secs.tolist()
    dls = WindowDataLoaders.from_df(back, secs=1, hop_secs=1, valid_pct=0, keep_unlabelled=False, **SPANS)
    assert [
        (path.parent.name, start, *label) for path, start, label in dls.items[["path", "start_secs", "label"]].values
    ] == [("xy"[at // 5], at, label) for at, label in enumerate(ODD_LABELS)]


def test_a_raven_table_also_comes_back_through_pandas():
    events = scores(label=["=1+1", "two\tcells\nand lines", '"owl'], path=ramp("a.wav", 300), score=0.25)
    table = pd.read_csv(*write_events(events, "a.txt"), sep="\t")
    assert table.iloc[1, :7].tolist() == [2, "Spectrogram 1", 1, 1, 2, 0, 50] and set(table.Score) == {0.25}
    columns = {
        "fn_col": "Begin Path",
        "label_col": "Annotation",
        "start_col": "Begin Time (s)",
        "end_col": "End Time (s)",
    }
    assert WindowDataLoaders.from_df(table, valid_pct=0, **columns).vocab == ['"owl', "=1+1", "two cells and lines"]


def test_tables_as_the_programs_save_them_and_empty_ones():
    header = "Selection\tView\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tSpecies\r\n"
    views = "".join(f"1\t{view}\t61,5\t62,5\tb.wav\t1,5\towl\r\n" for view in ("Waveform 1", "Spectrogram 1"))
    Path("raven.txt").write_bytes((header + views).encode("utf-8-sig"))
    Path("b.wav.txt").write_text("1.5\t2.5\towl\n\\\t100\t900\n\n")
    for file in ("raven.txt", "b.wav.txt"):
        assert read_events(file).iloc[:, :4].to_numpy().tolist() == [["b.wav", "owl", 1.5, 2.5]]
    two = scores(label=["a", "b"], path=["a.wav", "b.wav"])
    assert [len(read_events(*write_events(two[:0], "none.txt", way))) for way in ("raven", "audacity")] == [0, 0]
    with pytest.raises(ValueError, match="folder"):
        write_events(two, "both.txt", "audacity")


@pytest.mark.parametrize(
    "text, label, score",
    [
        (f"{TIMES}\tAnnotation\tSpecies\n1.5\t3\t\towl\n", "owl", -1),
        (f"{TIMES}\tCommon Name\tSpecies Code\tConfidence\n1.5\t3\towl\ttawowl\t0.75\n", "owl", 0.75),
        (f"{TIMES}\tAnnotation\tScore\n1.5\t3\towl\thigh\n", "owl", -1),
        (
            f'{TIMES.upper()} \tSPECIES\tScore\n\t\t\n0:01.5\t3\t"owl, ""young""\nor old"\t75%\n',
            'owl, "young"\nor old',
            0.75,
        ),
        (f"Dawn survey\n\n{TIMES};Label\n1,5;3;owl\n{TIMES};Label\n".replace("\t", ";"), "owl", -1),
        (
            'Start (s),End (s),Scientific name,Common name,Confidence\n1.5,3,Strix aluco,"owl, tawny",0.75',
            "owl, tawny",
            0.75,
        ),
        ("1.5\t3\tStrix aluco, owl\t0.75\n", "Strix aluco, owl", 0.75),
        ("1,5;3;owl\n", "owl", -1),
        ("start_time,end_time,species_name\n1.5,3,owl\n", "owl", -1),
    ],
)
def test_a_table_is_read_however_it_was_saved(text, label, score):
    assert read(text).fillna(-1).to_numpy()[:, 1:].tolist() == [[label, 1.5, 3, score]]


def test_no_row_or_label_is_lost():
    assert read('0\t1\t"owl\n1\t2\tbat\n2\t3\twren"\n3\t4\n').label.tolist() == ['"owl', "bat", 'wren"', ""]
    twice = f"Selection\t{TIMES}\tAnnotation\n1\t0\t1\towl\n1\t0\t1\tbat\n2\t0\t1\towl\n"
    assert read(twice).label.tolist() == ["owl", "bat", "owl"]
    assert read(f"{TIMES}\tLabel\n999.5\t1,000\towl\n").end_secs.tolist() == [1000]
    assert read("0\t1\tGrünspecht\n", encoding="utf-16").label.tolist() == ["Grünspecht"]
    assert read(f"{TIMES}\n").dtypes.iloc[2:].tolist() == [float] * 3


@pytest.mark.parametrize(
    "text, message, advice",
    [
        (f"{TIMES}\tLabel\n0\t1\towl\n\t\tbat\n", "t.txt.*in row 3", None),
        (f"{TIMES}\tLabel\n2\t1\towl\n", "row 2.*before the start", None),
        (f"{TIMES}\tLabel\n0\t1\t\towl\n", "row 2.*no header", None),
        (f"{TIMES}\tCall\n0\t1\towl\n", "label_col", {"label_col": "call"}),
        (f"{TIMES}\tAnnotation\tSpecies\n0\t1\tfaint\towl\n1\t2\t\towl\n", "label_col", {"label_col": "Species"}),
        (f"{TIMES}\tAnnotation\tSpecies\n0\t1\tfaint\towl\n", "label_col", {"label_col": "Species"}),
        ("0\t1\t\towl\n", "row 1.*no score", None),
        ("just some notes\n", "neither", None),
    ],
)
def test_what_could_be_misread_is_refused(text, message, advice):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert advice is None or set(read(text, **advice).label) == {"owl"}


def test_times_run_on_through_the_files_of_a_raven_table():
    files = [ramp(name, 6000) for name in ("a.wav", "b.wav")]
    events = scores(label=["owl", "bat"], path=files).assign(start_secs=[1, 3], end_secs=[2, 4])
    table = pd.read_csv(*write_events(events, "all.txt"), sep="\t")
    assert table[["Begin Time (s)", "File Offset (s)"]].to_numpy().tolist() == [[1, 1], [63, 3]]
    expected, bare = [("a.wav", 1, 2), ("b.wav", 3, 4)], table.drop(columns="File Offset (s)")
    assert places(read_events("all.txt")) == expected
    for rows in (bare, bare[1:]):
        with pytest.raises(ValueError, match="`recording`"):
            read(rows.to_csv(sep="\t", index=False))
    assert places(read(bare.to_csv(sep="\t", index=False), recording=files)) == expected
    with pytest.raises(ValueError, match="`recording`"):
        read_events("t.txt", files[::-1])
    assert (
        places(read(bare.assign(**{"Begin Time (s)": [1, 3], "End Time (s)": [2, 4]}).to_csv(index=False))) == expected
    )


def test_rows_are_matched_to_the_given_recordings_by_name():
    files = [ramp(name, 6000) for name in ("site/a.wav", "site/b.wav")]
    table = "start,end,label,audio\n3,4,owl,b.wav\n1,2,bat,a.wav\n"
    assert places(read(table)) == places(read(table, recording=files)) == [("b.wav", 3, 4), ("a.wav", 1, 2)]
    for text in ("3\t4\towl\n", f"{TIMES}\tLabel\n3\t4\towl\n"):
        assert places(read(text, "b.txt", recording="site")) == [("b.wav", 3, 4)]
    with pytest.raises(ValueError, match="No file in `recording`"):
        read("3\t4\towl\n", "c.txt", recording=files)


def test_a_track_is_not_written_that_could_not_be_read():
    with pytest.raises(ValueError, match="start_secs"):
        write_events(scores(label=["owl"], path="a.wav").assign(start_secs=3.0, end_secs=2.0), "a.txt")


@pytest.mark.parametrize("suffix", [".Table.1.selections.txt", ".txt", ".WAV.txt", ".BirdNET.selection.table.txt"])
def test_the_recording_beside_a_table_is_found(suffix):
    pond = ramp("site [1]/pond.2024.WAV", 500)
    ramp("site [1]/pond.wav", 500)
    for columns, cells in (("", ""), ("\tBegin Path", "\tC:\\Users\\me\\pond.2024.WAV")):
        events = read(f"{TIMES}\tLabel{columns}\n0\t1\towl{cells}\n", f"site [1]/pond.2024{suffix}")
        assert pond.samefile(events.path[0])


@both_formats
def test_writing_replaces_no_recording_and_no_other_recordings_table(format):
    first, second = (scores(label=[site], path=ramp(f"{site}/a.wav", 300)) for site in ("one", "two"))
    sound, _ = Path("one/a.wav").read_bytes(), Path("link.txt").symlink_to("one/a.wav")
    for target in ("one/a.wav", "link.txt"):
        with pytest.raises(FileExistsError, match="recording"):
            write_events(first, target, format, overwrite=True)
    (table,) = write_events(first, "out/", format)
    for target in ("out/", table):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write_events(second, target, format)
    assert Path("one/a.wav").read_bytes() == sound and read_events(table).label.tolist() == ["one"]
    assert read_events(*write_events(second, "out/", format, overwrite=True)).label.tolist() == ["two"]
    write_events(first, "one/", format)
    assert read_events(*write_events(first.assign(label="new"), "one/", format)).label.tolist() == ["new"]


@both_formats
def test_a_full_disk_leaves_the_old_table(format):
    resource = pytest.importorskip("resource")
    events = scores(label=["owl"] * 500, path=ramp("a.wav", 300))
    (table,) = write_events(events[:1], "a.txt", format)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_events(events, table, format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert len(read_events(table)) == 1 and sorted(os.listdir()) == ["a.txt", "a.wav"]
