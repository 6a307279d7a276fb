import csv
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holistic_jax.data.dataset import load_dataset
from holistic_jax.data.label_file import LabelFileOptions, read_label_file
from holistic_jax.errors import HolisticError, collect_reports

BASE_CSV = "path,labels\na.jpg,café\nb c.jpg,sky|sea\n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    for name in ("a.jpg", "b.jpg"):
        (directory / name).write_text(name)
    return directory / "labels.csv"


def read_rows(path, **options):
    return read_label_file(str(path), LabelFileOptions(**options))


def parse_pairs(path, content, label_column=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(row.path, row.labels) for row in read_rows(path, label_column=label_column)]


CSV_VARIANTS = {
    "plain": BASE_CSV,
    "bom": "\ufeff" + BASE_CSV,
    "crlf": BASE_CSV.replace("\n", "\r\n"),
    "cr": BASE_CSV.replace("\n", "\r"),
    "no final newline": BASE_CSV.strip(),
    "semicolons": BASE_CSV.replace(",", ";"),
    "tabs": BASE_CSV.replace(",", "\t"),
    "separator line": "sep=;\n" + BASE_CSV.replace(",", ";"),
    "title": 'Photos; "2024, by path\n,\n' + BASE_CSV,
    "blank rows": BASE_CSV.replace("\n", "\n\n,\n  \n"),
    "padding": BASE_CSV.replace(",", " ,\u00a0").replace("|", " | ").replace("\n", "\u200b \n"),
    "empty columns": "," + BASE_CSV.replace("\n", ",,\n,"),
    "header case": BASE_CSV.replace("path,labels", "PATH,Label"),
    "full-width header": BASE_CSV.replace("path", "ｐａｔｈ"),
    "decomposed": BASE_CSV.replace("é", "e\u0301"),
    "quoted": '"path", "labels"\n"a.jpg", "café"\n"b c.jpg", "sky|sea"\n',
    "other columns": ',labels,notes,path\n0,café,"x,\ny",a.jpg\n1,sky|sea,,b c.jpg\n',
    "concatenated files": BASE_CSV.replace("café\n", "café\n\ufeffpath,labels\n"),
    "repeated label": BASE_CSV.replace("sea", "sea||sky|"),
    "hugging face": BASE_CSV.replace("path,labels", "file_name,label"),
    "other names": BASE_CSV.replace("path,labels", "File Name,Category"),
    "camel case": BASE_CSV.replace("path,labels", "ImageId,Tags"),
    "plural": BASE_CSV.replace("path,labels", "filepaths,class-names"),
    "id beside a name": "id,class,image\n1,café,a.jpg\n2,sky|sea,b c.jpg\n",
    "primary names": "id,category,path,labels,Label_\n1,x,a.jpg,café,x\n2,x,b c.jpg,sky|sea,x\n",
    "title like a header": "Image,Category\n" + BASE_CSV,
    "python lists": "path,labels\na.jpg,['café']\nb c.jpg,\"['sky', 'sea']\"\n",
    "numpy lists": "path,labels\na.jpg,['café']\nb c.jpg,['sky' 'sea']\n",
    "json lists": 'path\tlabels\na.jpg\t["caf\\u00e9"]\nb c.jpg\t["sky","sea"]\n',
    "label studio": "annotation_id,annotator,choice,id,image,lead_time\n1,1,café,1,a.jpg,2.5\n"
    '2,1,"{""choices"": [""sky"", ""sea""]}",2,b c.jpg,1.0\n',
    "roboflow": "filename, Unlabeled, café, sky, sea\na.jpg, 0, 1, 0, 0\nb c.jpg, 0, 0, 1, 1\n",
    "indicator floats": ",image,café,sky,sea\n0,a.jpg,1.000e+00,0.0,0.0\n1,b c.jpg,0.0,1.0,1.0\n",
    "indicator words": "Name;me\nid;café;sky;sea\na.jpg;TRUE;;False\nb c.jpg;FALSE;True;True\n",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_parse_to_the_same_pairs(path, variant):
    assert parse_pairs(path, CSV_VARIANTS[variant]) == [
        ("a.jpg", ["café"]),
        ("b c.jpg", ["sky", "sea"]),
    ]


@pytest.mark.parametrize("separator", ",;\t")
def test_labels_are_read_verbatim(path, separator):
    names = ["NA", "None", "007", "1.0", "<b>x", "[red]x", "$x^$", "=1+1", 'a,"b', "#1", "ｘ²"]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("path", "label"), *enumerate(names)])
    assert [row.labels for row in read_rows(path)] == [[name] for name in names]


def test_label_column_overrides_detection(path):
    assert parse_pairs(path, "path,CD,labels\na.jpg,7,sky\n", "cd") == [("a.jpg", ["7"])]


def test_path_column_overrides_detection(path):
    path.write_text("image,File Name,label\nsmall.jpg,a.jpg,cat\n")
    assert [row.path for row in read_rows(path, path_column="file_name")] == ["a.jpg"]


def test_indicator_column_may_have_a_label_column_name(path):
    assert parse_pairs(path, "id,target,bow\na,1,0\nb,0,1\n") == [("a", ["target"]), ("b", ["bow"])]
    assert parse_pairs(path, "id,target,fold\na,1,0\nb,0,0\n") == [("a", ["1"]), ("b", ["0"])]
    assert parse_pairs(path, "id,class,checked\na,1,1\nb,0,1\n") == [("a", ["1"]), ("b", ["0"])]


@pytest.mark.parametrize(
    "variant", ["[{}, {}, {}]", "[{}. {}. {}.]", "[{}.0, {}.0, {}.0]", "{}|{}|{}"]
)
def test_indicator_vector_in_a_cell_yields_class_indices(path, variant):
    text = f"id\tlabel\na\t{variant.format(1, 0, 0)}\nb\t{variant.format(0, 1, 1)}\nc\t\n"
    assert parse_pairs(path, text) == [("a", ["0"]), ("b", ["1", "2"]), ("c", [])]


def test_ignored_non_indicator_columns_are_reported(path):
    with collect_reports() as reports:
        pairs = parse_pairs(path, "id,width,cat,dog,split\na,640,1,0,train\nb,480,0,1,test\n")
    assert pairs == [("a", ["cat"]), ("b", ["dog"])]
    assert ["ignoring 'width';" in report.reason for report in reports] == [True]


def test_line_numbers_include_titles_blank_lines_and_multiline_cells(path):
    path.write_text('Title\npath,label,notes\n\na.jpg,x,"one\ntwo"\nb.jpg,y\n')
    assert [row.line for row in read_rows(path)] == [4, 6]


INVALID_FILES = {
    "windows-1252": (BASE_CSV.encode("cp1252"), "save it as UTF-8"),
    "utf-16": (BASE_CSV.encode("utf-16"), "save it as UTF-8"),
    "workbook": (b"PK\x03\x04\x14\0\0\0", "CSV UTF-8"),
    "empty": ("", "empty"),
    "no header": ("a.jpg,cat\n", "'path' and 'labels' or 'label'"),
    "two label columns": ("path,label,labels\n", "line 1 has both"),
    "two path columns": ("image,file_name,label\n", "choose one with --path-column"),
    "two other label columns": ("id,class,tags\n", "choose one with --label-column"),
    "unknown path column": ("scan,label\n", "'scan', 'label'; name one with --path-column"),
    "unknown label column": ("id,has_cactus\na,1\n", "name one with --label-column"),
    "flags beside text": ("id,pet,dark,old\na,cat,0,0\nb,dog,1,0\n", "with --label-column"),
    "typo among flags": ("id,cat,dog\na,1,0\nb,0,1\nc,0,l\n", "line 4 has 'l' among the zeros"),
    "unquoted comma": (BASE_CSV + "c.jpg,sky,sea\n", "line 4 has 'sea' under no column"),
    "open quote": (BASE_CSV + 'c.jpg,"sky\nd.jpg,sea\n', "line 4 opens a quote"),
    "stray quotes": (BASE_CSV + 'c.jpg,"sky\nd.jpg,sea"\n', "line 4 has a line break"),
    "oversized cell": (BASE_CSV + "x" * 200_000, "line 4 is not valid CSV"),
}


@pytest.mark.parametrize("variant", INVALID_FILES)
def test_error_names_the_file_and_the_cause(path, variant):
    content, message = INVALID_FILES[variant]
    with pytest.raises(HolisticError, match=rf"labels\.csv: .*{message}"):
        parse_pairs(path, content)


def test_oversized_file_raises(tmp_path):
    with open(tmp_path / "oversized.csv", "wb") as file:
        file.truncate(257 * 2**20)
    with pytest.raises(HolisticError, match="the limit is 256"):
        read_rows(tmp_path / "oversized.csv")


HEADERS = ["", "path,label\n", "path,labels,split\n", "split;label;path\r\n", "path\tlabel\n"]
HEADERS += ["id,cat,dog\n", "image,tags,is_valid\n"]
TOKENS = [*',;\t|"\n\r\\ .\ufeff\x85\u2028', "path", "label", "test", "x" * 300]
TOKENS += ["0", "1", "a", "[", "]", "'"]
ROWS = ["a.jpg,cat,train\n", "b.jpg,dog,test\n", "a.jpg,dog\n", "b.jpg,cat|dog\n"]


@settings(max_examples=300)
@given(
    header=st.sampled_from(HEADERS),
    body=st.lists(
        st.sampled_from(TOKENS) | st.sampled_from(ROWS) | st.text(max_size=3), max_size=20
    ),
    tail=st.just(b"") | st.binary(max_size=4),
    split=st.sampled_from([None, "train", "test"]),
)
def test_arbitrary_file_loads_or_raises_holistic_error(path, header, body, tail, split):
    path.write_bytes((header + "".join(body)).encode() + tail)
    with collect_reports(), suppress(HolisticError):
        images, labels = load_dataset(path, split)
        assert len(set(images)) == len(labels) > 0
        assert all(labels)
