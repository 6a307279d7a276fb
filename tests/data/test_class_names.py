"""Normalisation of class names, and the file formats of `--names`."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from holistic_jax.data.class_names import normalise_to_text, read_names
from holistic_jax.errors import HolisticError, collect_reports

NAMES = ["sea", "no", "007"]
DOCUMENTS = [
    (".yaml", "train: ../train/images\nnc: 3\nnames: ['sea', 'no', '007']\n"),
    (".yaml", "# YOLO\npath: data\nnames:\n  - sea\n  - no  # not a boolean\n  - 007\n"),
    (".yml", "names:\n  10: 007\n  0: sea\n  2: no\n"),
    (".yaml", "- sea\n- no\n- 007\n"),
    (".json", json.dumps(NAMES, indent="\t")),
    (".json", '{"1": "no", "0": "sea", "2": "007"}'),
    (".json", '{"007": 2, "no": 1, "sea": 0}'),
    (".json", json.dumps({"id2label": dict(enumerate(NAMES)), "label2id": {}, "size": 224})),
    (
        ".json",
        json.dumps({"categories": [{"id": 1, "name": n, "supercategory": "x"} for n in NAMES]}),
    ),
    (".txt", "{0: 'sea',\n 1: 'no',\n 2: '007'}"),
    (".toml", 'title = "x"\nclasses = ["sea", "no", "007"]\n'),
    (".toml", '[names]\n0 = "sea"\n1 = "no"\n2 = "007"\n'),
    (".csv", "LabelName,DisplayName\n/m/0aa1,sea\n/m/0aa2,no\n/g/11b_3,007\n"),
    (".csv", "name,display_name\nwater_sea,sea\nanswer_no,no\nagent,007\n"),
    (".csv", "class_id;description\n0;sea\n1;no\n2;007\n"),
    (".tsv", "label\twords\nn01440764\tsea\nn01443537\tno\nn01484850\t007\n"),
]


def parse_names_text(directory, suffix, text):
    (path := directory / f"names{suffix}").write_text(text)
    with collect_reports():
        return read_names(str(path))


@pytest.mark.parametrize(("suffix", "text"), DOCUMENTS)
def test_format_is_detected_regardless_of_suffix(suffix, text, tmp_path):
    for actual_suffix in (suffix, suffix.upper(), "", ".txt", ".csv"):
        assert parse_names_text(tmp_path, actual_suffix, text) == NAMES


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".yaml", "train: images\nnc: 2\n", "expected a list of names"),
        (".yaml", "nc: 2\n", "expected a list of names"),
        (".txt", "train: images\nnc: 2\n", "expected a list of names"),
        (".txt", "/m/0aa1: sea\n/m/0aa2: sky\n", "expected a list of names"),
        (".yaml", "names:\n  0: sea\n  1:\n", "expected a list of names"),
        (".yaml", "names: [sea, sky\n", "cannot be parsed.*line 1"),
        (".txt", "nc: 2\nnames: [sea, sky\n", "cannot be parsed"),
        (".json", '{"width": 640, "height": 480}', "expected a list of names"),
        (".json", '{"animals": ["cat"], "plants": ["oak"]}', "expected a list of names"),
        (".json", '["sea", null, true]', "expected a list of names"),
        (".json", '[{"en": "sea", "de": "Meer"}]', "several columns"),
        (".json", "[" * 5000, "cannot be parsed"),
        (".json", '{"names": {}}', "expected a list of names|holds no name"),
        (".jsonl", '{"name": "sea"}\n{"name": "sky"}\n', "cannot be parsed"),
        (".xml", "<names>\n<name>sea</name>\n</names>\n", "cannot be parsed"),
        (".pbtxt", "item {\n  id: 1\n  name: 'sea'\n}\n", "cannot be parsed"),
        (".csv", "id,english,german\n0,sea,Meer\n1,sky,Himmel\n", "several columns"),
        (".csv", "class,category\nsea,water\noak,tree\n", "several columns"),
        (".csv", "LabelName\n/m/0aa1\n/m/0aa2\n", "contains identifiers"),
        (".txt", "/m/0aa1,sea\n/m/0aa2,sky\n", "several columns"),
    ],
    ids=lambda value: value[:20],
)
def test_unsupported_structures_raise(suffix, text, message, tmp_path):
    with pytest.raises(HolisticError, match=message):
        parse_names_text(tmp_path, suffix, text)


@pytest.mark.parametrize(
    "names",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["sign: stop", "sea", "sky"],
        ["[red] car", "#1 fan", "null"],
        ["747", "A380"],
        ["animal: cat", "plant: oak"],
        ["grade: 0", "grade: 1"],
        ["[background]", "[other]"],
        ["<unk>", "sea"],
        ["name", "label"],
    ],
)
def test_plain_lines_are_literal_names(names, tmp_path):
    assert parse_names_text(tmp_path, ".txt", "\n".join(names)) == names


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    names=st.lists(st.text("no0~#:,'\"[{é", min_size=1), min_size=1, max_size=12),
    serialise=st.sampled_from([json.dumps, yaml.safe_dump]),
    is_map=st.booleans(),
)
def test_serialised_names_round_trip(names, serialise, is_map, tmp_path_factory):
    text = serialise({"nc": len(names), "names": dict(enumerate(names)) if is_map else names})
    assert parse_names_text(tmp_path_factory.getbasetemp(), "", text) == names


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "living room") for name in ("LivingRoom", "living_room", " LIVING-ROOM ")),
        ("TVRoom", "tv room"),
        ("an iPhone and two TVs", "an iphone and two tvs"),
        ("GroßeÄpfel", "große äpfel"),
        ("cafe\u0301", "café"),
        ("森林", "森林"),
        (7, "7"),
    ],
)
def test_name_is_normalised_to_lower_case_words(name, expected):
    assert normalise_to_text(name) == expected


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("n.txt", "\ufeffcafe\u0301\r\n\r\n sea, calm\u200b\r森林"),
        ("n.csv", 'café\n"sea, calm"\n森林\n'),
        ("n.csv", 'café,,\n,,\n"sea, calm",,\n森林,,\n'),
        ("n.CSV", 'Classes\ncafé\n"sea, calm"\n森林\n'),
        ("n.csv", ',label\n0,café\n1,"sea, calm"\n2,森林\n'),
        ("n.csv", "label;name\n0;café\n1;sea, calm\n2;森林\n"),
        ("n.tsv", "class_name\tcount\ncafé\t3\nsea, calm\t4\n森林\t5\n"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*column header")
def test_text_and_csv_variants_parse_to_the_same_names(file, text, tmp_path):
    (tmp_path / file).write_bytes(text.encode())
    assert read_names(str(tmp_path / file)) == ["café", "sea, calm", "森林"]


@pytest.mark.parametrize("text", ["0,beach\n1,sea", "beach,sea", "name\nbeach\nsea, calm"])
@pytest.mark.filterwarnings("ignore:.*column header")
def test_several_headerless_columns_raise(text, tmp_path):
    (tmp_path / "n.csv").write_text(text)
    with pytest.raises(HolisticError, match="several columns"):
        read_names(str(tmp_path / "n.csv"))
