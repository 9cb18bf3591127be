import io
import unicodedata
from pathlib import Path

import pandas as pd
import pytest

from fastai_varlen.all import WindowDataLoaders, predict_recordings, seq_learner
from tests.audio.sounds import ramp
from tests.toys import quiet

SPANS = {"start_col": "from", "end_col": "to"}


@pytest.fixture(autouse=True)
def files(isolated):
    for name in ("a", "b", "c", "d", "sub/é"):
        ramp(f"root/{name}.wav", 1000)


def load(csv, **kwargs):
    table = pd.read_csv(io.StringIO(csv)) if isinstance(csv, str) else csv
    return WindowDataLoaders.from_df(table, "root", **{"valid_pct": 0, "shuffle": False, "seed": 0, **kwargs})


def targets(dl):
    """Each window's file, start and decoded target."""
    decoded = [y for batch in dl for _, y in dl.decode_batch(batch, max_n=99)]
    return [(path.stem, start, y) for path, start, y in zip(dl.items.path, dl.items.start_secs, decoded, strict=True)]


def labels(csv, **kwargs):
    return {name: y for name, _, y in targets(load(csv, **kwargs).train)}


def test_a_label_for_each_file_however_it_is_spelt():
    name = unicodedata.normalize("NFD", "sub\\é.wav")
    csv = f"File , Bird\n a.wav, owl\n,\n{name},wren \n{Path('root/b.wav').resolve()},owl\n./a.wav,owl\n"
    assert labels(csv, fn_col="file", label_col="bird") == {"a": "owl", "é": "wren", "b": "owl"}
    assert load(csv).train.n == 9
    assert labels("id,bird\né,7\n,\n", folder="sub", suff=".wav") == {"é": "7"}


def test_names_that_look_the_same_are_one_and_near_twins_draw_a_warning():
    assert load("f,y\na.wav,blue\xa0tit\nb.wav,blue  tit\nc.wav,e\u0301\nd.wav,é\n").vocab == ["blue tit", "é"]
    with pytest.warns(UserWarning, match="'north' and 'NORTH' count as two groups"):
        load("f,y,s\na.wav,owl,north\nb.wav,owl,NORTH\n", group_col="s")


def test_several_labels_come_from_a_delimiter_lists_or_rows():
    expected = {"a": ["owl", "wren"], "b": ["wren"], "c": []}
    assert labels("f,y\na.wav,wren; owl\nb.wav,wren\nc.wav,\n", label_delim=";") == expected
    assert labels(pd.DataFrame({"f": ["a.wav", "b.wav", "c.wav"], "y": [("owl", "wren"), {"wren"}, []]})) == expected
    assert labels("f,y\na.wav,owl\nb.wav,wren\na.wav,wren\n") == {"a": ["owl", "wren"], "b": ["wren"]}


def test_fractions_are_regressed():
    dls = load("f,y\na.wav,0.5\nb.wav,2\n")
    assert dls.one_batch()[1].tolist() == [0.5] * 3 + [2] * 3
    assert list(predict_recordings(quiet(seq_learner(dls)), "root/a.wav")) == ["path", "score"]


def test_spans_label_the_windows_that_they_overlap_enough():
    csv = "f,y,from,to\na.wav,owl,0:01,0:00:06\na.wav,wren,7.4,7.9\nb.wav,,,\nc.wav,rain,,\nd.wav,bat,5,5\n"
    assert targets(load(csv, hop_secs=5, **SPANS).train) == [
        *[("a", 0, ["owl"]), ("a", 5, ["wren"]), ("b", 0, []), ("b", 5, [])],
        *[("c", 0, ["rain"]), ("c", 5, ["rain"]), ("d", 0, []), ("d", 5, ["bat"])],
    ]
    assert targets(load(csv, hop_secs=5, min_overlap=0, **SPANS).train)[1] == ("a", 5, ["owl", "wren"])
    assert load(csv, hop_secs=5, keep_unlabelled=False, **SPANS).train.n == 5
    with pytest.warns(UserWarning, match="labels at 60-61 s of .*a.wav"):
        load("f,y,from,to\na.wav,owl,60,61\n", **SPANS)


def test_random_offsets_never_make_a_spans_label_wrong():
    dl, starts = load("f,y,from,to\na.wav,owl,4.6,5\n", secs=2, random_offsets=True, **SPANS).train, set()
    for x, y in (batch for _ in range(30) for batch in dl):
        overlaps = ((x > 460) & (x <= 500)).sum((1, 2))
        assert (overlaps >= 20).tolist() == y[:, 0].bool().tolist()
        starts |= set(x[:, 0, 0].tolist())
    assert len(starts) > 100


def test_a_start_column_alone_gives_one_window_for_each_start():
    dls = load("f,y,from\na.wav,owl,7\nb.wav,wren,1.5\na.wav,wren,0\n", start_col="from")
    assert targets(dls.train) == [("a", 7, "owl"), ("a", 0, "wren"), ("b", 1.5, "wren")]
    assert dls.one_batch()[0][:, 0, 0].tolist() == [701, 1, 151]


def test_balance_counts_unlabelled_windows_as_a_class():
    dl = load("f,y,from,to\na.wav,owl,0,1\n", secs=1, hop_secs=1, balance=True, shuffle=True, **SPANS).train
    assert dl.one_batch()[1].sum() == 5


def test_groups_and_a_given_split():
    csv = "f,y,site,v\na.wav,owl,x,yes\nb.wav,owl,x,TRUE\nc.wav,owl,z,0\nd.wav,owl,w,No\n"

    def stems(**kwargs):
        return [{path.stem for path in dl.items.path} for dl in load(csv, **kwargs).loaders]

    assert stems(valid_col="v") == [{"c", "d"}, {"a", "b"}]
    assert list(map(len, stems(valid_col="v", test_pct=0.25))) == [1, 2, 1]
    assert all(
        {"a", "b"} <= set.union(*(one for one in stems(group_col="site", valid_pct=0.5, seed=seed) if "a" in one))
        for seed in range(4)
    )


@pytest.mark.parametrize(
    "csv, kwargs, message",
    [
        ("f,y\na.wav,owl\nb.wav,\n", {}, r"no label in row 1 \(b.wav\)"),
        ("f,y\na.wav,owl\n,owl\n", {}, "Row 1 has no file name"),
        ("f,y\nz.wav,owl\n", {}, "None of the files exists, such as root/z.wav"),
        ("f;y\na.wav;owl\n", {}, "label_col=1.*sep="),
        ("f,y\na.wav,owl\n", {"group_col": "site"}, "group_col='site'"),
        ("f,y\na.wav,['owl']\n", {}, "text of a list"),
        ("f,y,s\na.wav,owl,x\na.wav,owl,z\n", {"group_col": "s"}, "'z' in row 1.*'x' in another"),
        ("f,y,s\na.wav,owl,\n", {"group_col": "s"}, "no usable `group` in row 0"),
        ("f,y,v\na.wav,owl,maybe\n", {"valid_col": "v"}, "no usable `is_valid`"),
        ("f,y,s,v\na.wav,owl,x,1\nb.wav,owl,x,0\n", {"group_col": "s", "valid_col": "v"}, "'x' on both sides"),
        ('f,y,from,to\na.wav,owl,"1,5",3\n', SPANS, "row 0.*'1,5'.*decimal"),
        ("f,y,from,to\na.wav,owl,3,2\n", SPANS, "before its start"),
        ("f,y,from,to\na.wav,owl,3,\n", SPANS, "A time of row 0"),
        ("f,y,from\na.wav,owl,30\n", {"start_col": "from"}, "30 s is outside"),
        ("f,y\n", {}, "no usable recording"),
    ],
)
def test_what_could_be_misread_is_refused(csv, kwargs, message):
    with pytest.raises((ValueError, KeyError, FileNotFoundError), match=message):
        load(csv, **kwargs)


def test_a_missing_file_costs_no_other_its_label():
    with pytest.warns(UserWarning, match="gone.wav"):
        assert labels("f,y\na.wav,owl\ngone.wav,bat\nb.wav,wren\n") == {"a": "owl", "b": "wren"}
