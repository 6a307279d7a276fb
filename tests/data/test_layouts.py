"""Top-level label tables, photo managers' directories and videos."""

import json
import os
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from holistic_jax.data.dataset import has_split, load_dataset, load_sources
from holistic_jax.data.directories import find_images
from holistic_jax.data.sources import find_unlabelled_images
from holistic_jax.errors import HolisticError, collect_reports

QUICKTIME_HEADER = b"\0\0\0\x14ftypqt  \0\0\0\0qt  "
PETS = {"cat/a.jpg": "cat", "cat/b.jpg": "cat", "dog/c.jpg": "dog", "dog/d.jpg": "dog"}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*paths, content=None):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(path) if content is None else content)


def write_table(path, labels, header="path,label"):
    Path(path).write_text("\n".join([header, *map(",".join, labels.items())]))


def load_labels(*arguments, **options):
    """Return the label of each path in the working directory, and the reports as text."""
    with collect_reports() as reports:
        images, labels = load_dataset(".", *arguments, **options)
    return dict(zip(map(os.path.relpath, images), labels, strict=True)), list(map(str, reports))


def write_shards(first="part0", second="part1"):
    paths = [f"{first}/a.jpg", f"{first}/b.jpg", f"{second}/c.jpg", f"{second}/d.jpg"]
    write_files(*paths)
    return dict(zip(paths, ["cat", "dog"] * 2, strict=True))


@pytest.mark.parametrize("table", ["labels.csv", "Ground Truth.TSV", "annotations.txt"])
@pytest.mark.parametrize(
    "directories",
    [("part0", "part1"), ("batch_a", "batch_b"), ("2023-01", "2024-12"), ("0a", "ff")],
)
def test_top_level_table_labels_storage_directories(table, directories):
    expected = write_shards(*directories)
    write_table(table, expected)
    assert load_labels() == (expected, [])


@pytest.mark.parametrize(("images", "masks"), [("images", "masks"), ("scans", "outlines")])
def test_top_level_table_excludes_masks(images, masks):
    expected = write_shards(images, images)
    write_shards(masks, masks)
    write_table("labels.csv", expected)
    labels, [report] = load_labels()
    assert labels == expected
    assert f"{masks}/a.jpg and 3 more: not listed" in report


def test_top_level_table_may_list_ids_and_splits():
    write_shards()
    rows = {"a": "cat,train", "b": "dog,train", "c": "cat,test", "d": "dog,test"}
    write_table("labels.csv", rows, "image_id,class,split")
    assert has_split(".")
    assert load_labels("test") == ({"part1/c.jpg": "cat", "part1/d.jpg": "dog"}, [])


def test_tables_of_held_out_images_are_not_training_labels():
    expected = write_shards("train_images", "train_images")
    write_files("test_images/x.jpg", "test_images/y.jpg")
    write_table("sample_submission.csv", {"x.jpg": "cat", "y.jpg": "dog"})
    with pytest.raises(HolisticError, match="training and test directories"):
        load_labels("train")
    write_table("train.csv", expected)
    Path("test.csv").write_text("path\nx.jpg\ny.jpg\n")
    assert load_labels("train")[0] == expected


@pytest.mark.parametrize(
    "labels",
    [
        PETS | {"dog/d.jpg": "cat"},
        dict(zip(PETS, ["indoor", "outdoor"] * 2, strict=True)),
        {"cat/a.jpg": "blurred"},
    ],
)
def test_table_that_contradicts_class_directories_raises_with_both_options(labels):
    write_files(*PETS)
    write_table("labels.csv", labels)
    with pytest.raises(HolisticError, match=r"pass \./labels\.csv .* or .* directories as classes"):
        load_labels()
    assert load_labels("test", label_column="label")[0] == labels


def test_numbered_class_directories_are_compared_with_the_table():
    write_table("labels.csv", {path: path[0] for path in write_shards("0", "1")} | {"0/a.jpg": "1"})
    with pytest.raises(HolisticError, match=r"line 2 labels 0/a\.jpg as '1'"):
        load_labels()


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ncat/a.jpg,Cat\ndog/c.jpg,Dog\n",
        "id,label\n1,dog\n2,cat\n",
        "epoch,loss\n1,0.5\n",
        "id,name\n0,cat\n1,dog\n",
        "path,label\ncat/a.jpg,0\ncat/b.jpg,0\ndog/c.jpg,1\n",
        "path,label\nelsewhere/x.jpg,cow\n",
        "path,rank,label,probability,unfamiliar\ncat/a.jpg,1,dog,0.6,false\n",
        "path,problem,label,suggested,score,other\ncat/a.jpg,label,dog,cat,0.6,\n",
    ],
)
def test_other_tables_leave_class_directories_as_classes(text):
    expected = PETS | {"cat/1.jpg": "cat", "dog/2.jpg": "dog"}
    write_files(*expected)
    Path("table.csv").write_text(text)
    assert load_labels() == (expected, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"part0/a.jpg,cat\n", "no header row"),
        (b"path,label\npart0/a.jpg,\n,\n,cat\n", "the label is empty"),
        (b"id,has_cactus\na,1\n", "--label-column"),
        ("path,label\npart0/a.jpg,café\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_unreadable_table_beside_storage_directories_raises(content, message):
    write_shards()
    write_files("labels.csv", content=content)
    with pytest.raises(HolisticError, match=message):
        load_labels()


@pytest.mark.parametrize(
    ("table", "serialise"),
    [
        ("labels.txt", lambda labels: "\n".join(map(" ".join, labels.items()))),
        ("labels.json", json.dumps),
        ("labels.json", lambda labels: json.dumps({Path(p).stem: labels[p] for p in labels})),
        ("x.json", lambda labels: json.dumps([{"file": p, "class": labels[p]} for p in labels])),
        ("x.csv", lambda labels: "image,label\na,cat\nb,dog\nc,cat\nd,dog"),
        ("x.csv", lambda labels: "\n".join(["path,label,query", *map(",".join, labels.items())])),
    ],
)
def test_other_table_formats_label_storage_directories(table, serialise):
    expected = write_shards()
    Path(table).write_text(serialise(expected))
    assert load_labels() == (expected, [])


@pytest.mark.parametrize("table", ["labels.xlsx", "coco.json", "boxes.txt"])
def test_unsupported_table_raises_beside_storage_and_is_reported_beside_classes(table):
    if table.endswith(".xlsx"):
        with zipfile.ZipFile(table, "w", zipfile.ZIP_DEFLATED) as workbook:
            workbook.writestr("xl/sharedStrings.xml", "<sst><si><t>a.jpg</t></si></sst>")
    else:
        is_json = table.endswith(".json")
        Path(table).write_text('{"images": [{"file_name": "a.jpg"}]}' if is_json else "a.jpg 1 2 3")
    write_shards()
    with pytest.raises(HolisticError, match=table):
        load_labels()
    Path("part0").rename("cat")
    Path("part1").rename("dog")
    labels, [report] = load_labels()
    assert labels == PETS
    assert table in report


@pytest.mark.parametrize("classes", [("1", "2"), ("n01", "n02"), ("tabby_cat", "dog")])
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("classes.csv", "class_id,name\n0,caf\xe9\n1,bar\n"),
        ("README.txt", "Pets\n\nFor example, a.jpg shows\nthe first class.\n"),
        ("files.txt", "a.jpg\nb.jpg\nc.jpg\nd.jpg\n"),
        ("hashes.json", '{"a.jpg": "0f", "b.jpg": "1e", "c.jpg": "2d", "d.jpg": "3c"}'),
        ("splits.json", '{"a.jpg": "train", "c.jpg": "test"}'),
        ("train.txt", "a.jpg 0\nb.jpg 0\nc.jpg 1\nd.jpg 1\n"),
        ("out.json", '[\n{"path": "a.jpg", "label": "x", "probability": 1, "unfamiliar": false}]'),
    ],
)
def test_unrelated_or_consistent_files_leave_directories_as_classes(classes, file, text):
    expected = {path: os.path.dirname(path) for path in write_shards(*classes)}
    Path(file).write_text(text, encoding="latin-1")
    assert load_labels() == (expected, [])


@pytest.mark.parametrize("directories", [("images", "images"), ("train", "test")])
def test_table_file_names_define_the_split(directories):
    rows = list(write_shards(*directories).items())
    write_table("train.csv", dict(rows[:2]))
    write_table("test.csv", dict(rows[2:]))
    assert load_labels("train") == (dict(rows[:2]), [])
    assert load_labels("test") == (dict(rows[2:]), [])


@pytest.mark.parametrize("masks", ["masks", "Lung Masks", "ground_truth"])
def test_masks_in_class_directories_are_skipped_and_reported(masks):
    expected = {f"{c}/{d}/a.jpg": c for c in ("cat", "dog") for d in ("images", "extra")}
    write_files(*expected, f"cat/{masks}/a.png", f"dog/{masks}/a.png")
    labels, reports = load_labels()
    assert labels == expected
    assert [r.partition(":")[0] for r in reports] == [
        f"skipped ./{name}/{masks}" for name in ("cat", "dog")
    ]


def test_images_beside_masks_without_a_table_raise():
    write_shards("images", "masks")
    with pytest.raises(HolisticError, match="masks contains annotations"):
        load_labels()


def test_numeric_ids_may_list_a_minority_of_the_images():
    write_files(*(f"part{number % 2}/{number}.jpg" for number in range(8)))
    write_table("labels.csv", {"1": "cat", "2": "cat", "3": "dog"}, "id,label")
    assert load_labels()[0] == {"part1/1.jpg": "cat", "part0/2.jpg": "cat", "part1/3.jpg": "dog"}


@pytest.mark.parametrize(
    ("table", "line"), [("labels.txt", "cat part0/a.jpg"), ("labels.yaml", "part0/a.jpg: cat")]
)
def test_unsupported_lines_beside_storage_directories_raise(table, line):
    write_shards()
    Path(table).write_text(line)
    with pytest.raises(HolisticError, match=table):
        load_labels()


def test_two_label_tables_raise():
    for table in ("new.csv", "old.csv"):
        write_table(table, write_shards())
    with pytest.raises(HolisticError, match=r"new\.csv and \./old\.csv each label the images"):
        load_labels()


@pytest.mark.parametrize("subdirectory", ["images", "JPEGImages"])
def test_single_subdirectory_per_class_is_not_reported(subdirectory):
    expected = {f"{name}/{subdirectory}/a.jpg": name for name in ("cat", "dog")}
    write_files(*expected)
    assert load_labels() == (expected, [])


def test_images_and_annotations_per_class_are_not_reported():
    expected = {"cat/images/a.jpg": "cat", "dog/images/a.jpg": "dog"}
    write_files(*expected, "cat/labels/a.txt", "dog/labels/a.txt")
    assert load_labels() == (expected, [])


@pytest.mark.parametrize(
    ("original", "derived"),
    [
        ("P.photoslibrary/originals/0", "P.photoslibrary/resources/derivatives/masters/0"),
        ("P.PhotosLibrary/Masters/2016", "P.PhotosLibrary/Thumbnails/2016"),
        ("iPhoto.photolibrary/Masters", "iPhoto.photolibrary/Previews"),
        ("iPhoto Library/Originals", "iPhoto Library/Data"),
        ("A.migratedaplibrary/Masters", "A.migratedaplibrary/Previews"),
        ("C.cocatalog/Originals", "C.cocatalog/Cache/Previews"),
        ("CaptureOne/Session/Capture", "CaptureOne/Session/Capture/CaptureOne/Cache/Proxies"),
        ("Lightroom/2024", "Lightroom/Catalog Smart Previews.lrdata/0"),
        ("L.lrlibrary/0a1b/originals/2024", "L.lrlibrary/0a1b/previews"),
        ("immich/library/admin", "immich/thumbs/0a:immich/profile/0a:immich/encoded-video"),
        ("prism/originals", "prism/storage/cache/thumbnails/0:prism/storage/sidecar/2024"),
        ("nas", "nas/@eaDir/a.jpg:nas/.@__thumb:nas/.dtrash/files"),
    ],
)
def test_photo_manager_previews_are_ignored_and_originals_found(original, derived):
    write_files(*(f"Pictures/{directory}/a.jpg" for directory in [original, *derived.split(":")]))
    with collect_reports() as reports:
        assert list(find_images("Pictures")) == [f"Pictures/{original}/a.jpg"]
    assert reports == []


def test_classes_named_like_cache_directories_are_loaded():
    names = ["Previews", "Thumbnails", "cache", "profile", "resources", "sidecar", "thumbs"]
    expected = {f"{name}/a.jpg": name for name in names}
    write_files(*expected)
    assert load_labels() == (expected, [])


@pytest.mark.parametrize(
    "load_images",
    [
        lambda paths: list(find_images(".")),
        lambda paths: list(find_images(paths)),
        lambda paths: find_unlabelled_images(paths),
        lambda paths: load_dataset(".")[0],
        lambda paths: load_sources(".").images,
        lambda paths: load_dataset(".labels.csv")[0],
    ],
)
def test_videos_are_counted_in_one_report(load_images):
    videos = ["cat/a.MOV", "cat/b.mp4", "dog/c.MP", "dog/d.MTS"]
    write_files(*PETS)
    write_files(*videos[:3], content=QUICKTIME_HEADER)
    write_files(videos[3])
    paths = sorted([*PETS, *videos])
    write_table(".labels.csv", {path: path[:3] for path in paths})
    with collect_reports() as reports:
        assert list(map(os.path.relpath, load_images(paths))) == list(PETS)
    assert [report.reason for report in reports] == ["4 videos, not read"]


def test_image_with_a_video_suffix_is_an_image():
    Image.new("L", (20, 20)).save("a.mov", "PNG")
    assert [*find_images("."), *find_images("a.mov")] == ["./a.mov", "a.mov"]
