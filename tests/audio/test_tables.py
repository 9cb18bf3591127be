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
    assert labels("id,bird\né,owl\n,\n", folder="sub", suff=".wav") == {"é": "owl"}


def test_labels_and_groups_that_look_the_same_are_refused_unless_listed():
    csv = "f,y,s\na.wav,owl,north\nb.wav,Owl,NORTH\n"
    with pytest.raises(ValueError, match="vocab="):
        load(csv)
    assert load(csv, vocab=["owl", "Owl"]).vocab == ["owl", "Owl"]
    with pytest.raises(ValueError, match="'north' and 'NORTH'"):
        load(csv, vocab=["owl", "Owl"], group_col="s")


def test_a_species_list_sets_the_classes_and_other_labels_can_be_dropped():
    csv, vocab = "f,y,also\na.wav,owl,['frog']\nb.wav,frog,[]\nc.wav,wren,['owl']\n", ["wren", "bat", "owl"]
    with pytest.raises(ValueError, match="(?s)'frog'.*drop_other_labels"):
        load(csv, vocab=vocab)
    dls = load(csv, vocab=vocab, drop_other_labels=True, secs=10)
    assert dls.vocab == vocab and dls.one_batch()[1].tolist() == [2, 0] and list(dls.skipped) == [Path("root/b.wav")]
    dls = load(csv, vocab=vocab, drop_other_labels=True, secs=10, label_col=["y", "also"], label_wgts=(1, 0.5))
    assert dls.one_batch()[1].tolist() == [[0, 0, 1], [0, 0, 0], [1, 0, 0.5]]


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


@pytest.mark.parametrize(
    "span, kwargs, advice",
    [
        ("2,3", {"secs": 1, "hop_secs": 5}, {"hop_secs": 1}),
        ("9.95,10", {"secs": 4.97, "hop_secs": 4.97}, {"tail": "all", "min_tail_secs": 0}),
    ],
)
def test_a_span_that_labels_no_window_is_refused(span, kwargs, advice):
    csv = f"f,y,from,to\na.wav,owl,{span}\nb.wav,bat,0,1\n"
    with pytest.raises(ValueError, match="row 0.*a.wav.*hop_secs"):
        load(csv, **kwargs, **SPANS)
    assert ["owl"] in load(csv, **kwargs | advice, **SPANS).items.label.map(list).tolist()
    with pytest.warns(UserWarning, match="row 0.*skipped"):
        load(csv, on_error="skip", **kwargs, **SPANS)


def test_the_times_of_events_are_not_ignored():
    with pytest.raises(ValueError, match="'start_secs' as `start_col`"):
        load("f,y,start_secs,end_secs\na.wav,owl,2,3\n")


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
        ("f,y\na.wav,owl\nb.wav,\n", {}, r"row 1 \(root/b.wav\)"),
        ("f,y\na.wav,owl\n,owl\n", {}, "position 1.*no file name"),
        ("f,y\na.wav,owl\nsbu/é.wav,owl\n", {}, "(?s)on_error.*sbu/é.wav"),
        ("f;y\na.wav;owl\n", {}, "label_col=1.*sep="),
        ("f,y\na.wav,owl\n", {"group_col": "site"}, "group_col='site'"),
        ("f,y,s\na.wav,owl,x\na.wav,owl,z\n", {"group_col": "s"}, "'z'.*'x' in another"),
        ("f,y,s\na.wav,owl,\n", {"group_col": "s"}, "group_col"),
        ("f,y,v\na.wav,owl,maybe\n", {"valid_col": "v"}, "maybe"),
        ("f,y,s,v\na.wav,owl,x,1\nb.wav,owl,x,0\n", {"group_col": "s", "valid_col": "v"}, "'x'"),
        ('f,y,from,to\na.wav,owl,"1,5",3\n', SPANS, "'1,5'.*decimal"),
        ("f,y,from,to\na.wav,owl,3,2\n", SPANS, "before its start"),
        ("f,y,from,to\na.wav,owl,3,\n", SPANS, "both times"),
        ("f,y,from,to\na.wav,owl,1500,2500\n", SPANS, "row 0.*a.wav.*lasts 10 s"),
        ("f,y,from,to\na.wav,owl,0,900\n", SPANS, "row 0.*a.wav.*lasts 10 s"),
        ("f,y,from\na.wav,owl,30\n", {"start_col": "from"}, "30 s is outside"),
        ("f,y\n", {}, "no recording"),
    ],
)
def test_what_could_be_misread_is_refused(csv, kwargs, message):
    with pytest.raises((ValueError, KeyError, FileNotFoundError), match=message):
        load(csv, **kwargs)


def test_a_missing_file_costs_no_other_its_label():
    with pytest.warns(UserWarning, match="gone.wav"):
        assert labels("f,y\na.wav,owl\ngone.wav,bat\nb.wav,wren\n", on_error="skip") == {"a": "owl", "b": "wren"}
    Path("root/junk.wav").write_text("not audio"), Path("root/empty.wav").touch()
    with pytest.raises(ValueError, match="(?s)on_error.*junk.wav"):
        load("f,y\na.wav,owl\njunk.wav,owl\nb.wav,wren\n")
    with pytest.warns(UserWarning, match="empty.wav"), pytest.raises(ValueError, match="'bat'.*on_error"):
        load("f,y\na.wav,owl\nempty.wav,bat\nb.wav,wren\n")


def test_each_recording_is_validated_in_one_fold_with_its_site():
    csv = "f,y,site\na.wav,owl,x\nb.wav,owl,x\nc.wav,bat,y\nd.wav,bat,z\n"
    folds = [load(csv, n_folds=3, fold=fold, group_col="site").valid.items.path.unique() for fold in range(3)]
    assert sorted("".join(path.stem for path in paths) for paths in folds) == ["ab", "c", "d"]


def test_windows_share_the_lists_of_their_rows():
    spans = pd.DataFrame({"f": "a.wav", "y": "owl", "from": range(9), "to": range(1, 10), "sure": range(9)})
    items = load(spans, secs=1, hop_secs=0.01, **SPANS).train.items
    assert len(items) == 901 and len(set(map(id, items.sure))) < 20 and items.sure[250] == [2, 3]
