"""`load_dataset` decodes no image, so the test files contain arbitrary distinct bytes."""

import os
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from holistic_jax.data.dataset import has_split, load_dataset
from holistic_jax.data.directories import find_images
from holistic_jax.errors import HolisticError, InputReport, collect_reports
from holistic_jax.storage.inputs import MISSING_MESSAGE

PETS = [("cat/a.jpg", "cat"), ("dog/b.jpg", "dog")]
PET_ROWS = "path,label\ncat/a.jpg,cat\ndog/b.jpg,dog\n"


@pytest.fixture(autouse=True)
def _create_pet_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files("cat/a.jpg", "dog/b.jpg")


def write_files(*names, content=None):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(os.fsencode(name) if content is None else content)


def load_pairs(source=".", *arguments, **options):
    """Return the (path, label) pairs, and the reports as text."""
    with collect_reports() as reports:
        images, labels = load_dataset(source, *arguments, **options)
    return list(zip(map(os.path.relpath, images), labels, strict=True)), list(map(str, reports))


def load_csv(text, *arguments, **options):
    write_files("labels.csv", content=text.encode())
    return load_pairs("labels.csv", *arguments, **options)


def test_hidden_system_and_sidecar_files_are_ignored():
    write_files(".ipynb_checkpoints/a.jpg", "__MACOSX/cat/a.jpg", "cat/._a.jpg", "cat/Thumbs.db")
    write_files("cat/@eaDir/a.jpg", "cat/a.xmp", "cat/a.jpg:Zone.Identifier", "README", "notes.txt")
    assert load_pairs() == (PETS, [])


def test_nested_and_upper_case_files_load_and_empty_class_is_reported():
    write_files("cat/B.JPG", "cat/trip/b.jpeg")
    os.mkdir("bird")
    pairs, reports = load_pairs()
    assert sorted(pairs) == sorted([*PETS, ("cat/B.JPG", "cat"), ("cat/trip/b.jpeg", "cat")])
    assert reports == ["skipped ./bird: a class directory with no images"]


def test_image_is_detected_by_content():
    for name in ("cat/download", "cat/x.txt"):
        Image.new("L", (20, 20), len(name)).save(name, "PNG")
    assert load_pairs() == ([PETS[0], ("cat/download", "cat"), ("cat/x.txt", "cat"), PETS[1]], [])


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("cat/x.psd", b"8BPS", "convert it"),
        ("cat/x.zip", b"PK", "unpack it"),
        ("cat/x.jpg", b"", "empty"),
        ("x.jpg", b"x", "not in a class directory"),
    ],
)
def test_skipped_file_is_reported(name, content, reason):
    write_files(name, content=content)
    pairs, [report] = load_pairs()
    assert pairs == PETS
    assert name in report
    assert reason in report


def test_class_of_unusable_files_is_reported_and_dropped():
    write_files("cow/a.psd")
    write_files("cow/b.jpg", content=b"")
    pairs, reports = load_pairs()
    assert pairs == PETS
    assert any("cow" in report and "class" in report for report in reports)


def test_symlinks_cause_no_cycles_or_label_changes():
    for link, target in {"cat/up": "..", "cat/self": ".", "cat/pal": "../dog", "a": "dog"}.items():
        os.symlink(target, link)
    os.symlink("knot", "cat/knot")
    os.symlink("nowhere", "cat/gone.jpg")
    pairs, reports = load_pairs()
    assert pairs == PETS
    assert {report.split(":")[0] for report in reports} == {
        f"skipped ./{name}" for name in ("a", "cat/knot", "cat/gone.jpg")
    }


def test_labels_are_directory_names_not_indices():
    write_files("x/1/a.jpg", "x/2/a.jpg", "x/10/a.jpg", "y/2/a.jpg", "y/10/a.jpg")
    assert load_dataset("x")[1] == ["1", "10", "2"]
    assert load_dataset("y")[1] == ["10", "2"]


def test_composed_and_decomposed_accents_are_one_class():
    decomposed_path = unicodedata.normalize("NFD", "café/猫 1.jpg")
    write_files(decomposed_path)
    assert load_pairs() == ([(decomposed_path, "café"), *PETS], [])
    assert load_csv(PET_ROWS + "café/猫 1.jpg,café\n") == ([*PETS, (decomposed_path, "café")], [])


def test_single_class_raises_except_for_the_test_split():
    write_files("one/cat/a.jpg")
    with pytest.raises(HolisticError, match="only the class 'cat'"):
        load_pairs("one")
    assert load_pairs("one", "test") == ([("one/cat/a.jpg", "cat")], [])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["gone"], "gone: no such"),
        (["cat"], "no class directories"),
        ([".", "dev"], "split must be"),
    ],
)
def test_invalid_arguments_raise(arguments, reason):
    with pytest.raises(HolisticError, match=reason):
        load_pairs(*arguments)


@pytest.mark.parametrize("inner_path", ["cat/a.jpg", "a.jpg"])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("seg_train", "Test Set"),
        ("train", "dev"),
        ("train2017", "val2017"),
        ("TrainImages", "hold-out"),
        ("val", "test"),
        ("trainval", "development"),
        ("cars_train", "cars dev set"),
    ],
)
def test_split_directories_are_not_classes(train, test, inner_path):
    write_files(f"x/{train}/{inner_path}", f"x/{test}/{inner_path}")
    with pytest.raises(HolisticError, match=f"use x/{train}$"):
        load_pairs("x", "train")
    with pytest.raises(HolisticError, match=f"use x/{test}$"):
        load_pairs("x", "test")


def test_train_can_be_a_class():
    write_files("x/car/a.jpg", "x/test tube/a.jpg", "x/train/a.jpg")
    assert load_dataset("x")[1] == ["car", "test tube", "train"]


@pytest.mark.parametrize(
    "classes",
    [("Ann", "Dev Patel", "train"), ("test print", "valid ticket"), ("eval kit", "train")],
)
def test_class_name_may_contain_a_split_name(classes):
    write_files(*(f"x/{name}/{number}/a.jpg" for number, name in enumerate(classes)))
    assert tuple(load_dataset("x")[1]) == classes


def test_exact_duplicate_is_loaded_once():
    write_files("cat/copy.jpg", content=b"cat/a.jpg")
    pairs, [report] = load_pairs()
    assert pairs == PETS
    assert "cat/copy.jpg: duplicate of ./cat/a.jpg" in report


def test_one_image_in_two_classes_is_a_conflict():
    write_files("cat/x.jpg", "dog/y.jpg", content=b"same")
    pairs, reports = load_pairs()
    assert pairs == PETS
    assert len(reports) == 2
    assert all(
        word in report for report in reports for word in ("conflict", "cat/x.jpg", "dog/y.jpg")
    )


def test_multilabel_duplicates_merge_their_labels():
    write_files("x.jpg", content=b"cat/a.jpg")
    pairs, _ = load_csv("path,labels\ncat/a.jpg,cat\nx.jpg,pet\ndog/b.jpg,dog|pet\n")
    assert pairs == [("cat/a.jpg", ["cat", "pet"]), ("dog/b.jpg", ["dog", "pet"])]


def test_long_format_rows_merge_into_label_lists():
    pairs = [("cat/a.jpg", ["cat", "pet"]), ("dog/b.jpg", ["dog", "pet"])]
    assert load_csv(PET_ROWS + "cat/a.jpg,pet\ndog/b.jpg,pet\n") == (pairs, [])


def test_test_split_excludes_duplicates_of_training_images():
    write_files("x.jpg", content=b"cat/a.jpg")
    write_files("y.jpg", "z.jpg")
    text = "path,label,split\ncat/a.jpg,cat,Train\ndog/b.jpg,dog,training\n"
    text += "x.jpg,cat,test\ny.jpg,dog,TEST\nz.jpg,dog,val\n"
    assert load_csv(text, "train")[0] == PETS
    assert load_csv(text, "test") == (
        [("y.jpg", "dog")],
        [
            "skipped labels.csv line 6: split 'val' is neither 'train' nor 'test'",
            "skipped x.jpg: duplicate of the training image cat/a.jpg",
            "skipped class 'cat': all of its images were skipped",
        ],
    )
    assert has_split("labels.csv")


def test_without_a_split_column_every_row_is_used():
    assert load_csv(PET_ROWS, "test") == (PETS, [])
    assert not has_split("labels.csv")
    assert not has_split(".")


@pytest.mark.parametrize(
    "listed_path", ["../cat/a.jpg", "..\\cat\\a.jpg", "../Cat/A.JPG", "{}/cat/a.jpg"]
)
def test_paths_are_absolute_or_relative_to_the_label_file(listed_path, tmp_path):
    text = f"path,label\n{listed_path.format(tmp_path)},cat\n../dog/b.jpg,dog\n"
    write_files("lists/all.csv", content=text.encode())
    assert load_pairs("lists/all.csv") == (PETS, [])


def test_invalid_rows_are_reported_with_line_numbers():
    assert load_csv(f"Pets\n{PET_ROWS}\ngone.jpg,cat\ncat/a.jpg,\n,dog\n") == (
        PETS,
        [
            f"skipped labels.csv line 6: gone.jpg: {MISSING_MESSAGE}",
            "skipped labels.csv line 7: cat/a.jpg: the label is empty",
            "skipped labels.csv line 8: the path is empty",
        ],
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("path,label\nz.jpg,cat\n", r"line 2: z\.jpg: no such.*relative to the label file"),
        ("path,label\ncat/a.jpg,\n", "the label is empty$"),
        ("path,label\n", "no usable labelled image"),
        ("path,label,split\ncat/a.jpg,cat,1\n", "no 'train' rows; its split column contains '1'"),
    ],
)
def test_label_file_without_usable_rows_raises(text, reason):
    with pytest.raises(HolisticError, match=reason):
        load_csv(text, "train")


@pytest.mark.parametrize(
    ("labels", "message"), [(("cat", "Cat"), "only in case"), (("sky", "sky;sea"), "join several")]
)
def test_ambiguous_labels_are_loaded_and_reported(labels, message):
    pairs, [report] = load_csv("path,label\ncat/a.jpg,{}\ndog/b.jpg,{}\n".format(*labels))
    assert tuple(label for _, label in pairs) == labels
    assert message in report
    assert not report.startswith("skipped")


def test_reports_are_warnings_unless_collected():
    os.mkdir("bird")
    with pytest.warns(InputReport, match="bird"):
        load_dataset(".")


def test_find_images_preserves_argument_order():
    write_files("cat/.b.jpg", "cat/trip/c.png", "notes.txt")
    with collect_reports() as reports:
        images = list(find_images(["dog", "gone", "notes.txt", Path("cat"), "cat/trip"]))
    assert images == ["dog/b.jpg", "notes.txt", "cat/a.jpg", "cat/trip/c.png"]
    assert [report.source for report in reports] == ["gone"]


def test_find_images_accepts_a_single_path():
    assert list(find_images("dog")) == ["dog/b.jpg"]


def test_class_with_only_missing_files_is_reported():
    pairs, reports = load_csv(PET_ROWS + "cow/a.jpg,cow\n")
    assert pairs == PETS
    assert reports[-1] == "skipped class 'cow': all of its images were skipped"


@pytest.mark.parametrize("name", ["@Recycle", "@Recently-Snapshot", "FOUND.007", "RECYCLER"])
def test_system_directory_is_not_a_class(name):
    write_files(f"{name}/old.jpg", f"cat/{name}/old.jpg")
    assert load_pairs() == (PETS, [])


def test_class_name_may_resemble_a_system_directory():
    write_files("@home/a.jpg", "recycled/a.jpg")
    assert load_dataset(".")[1] == ["@home", "cat", "dog", "recycled"]


@pytest.mark.parametrize("suffix", ["HEIC", "heif", "hif", "avif"])
def test_heif_and_avif_suffixes_are_images(suffix):
    write_files(f"x/a.{suffix}")
    assert list(find_images("x")) == [f"x/a.{suffix}"]


def test_classes_with_shared_subdirectory_names_are_reported():
    write_files("x/cat/2023/a.jpg", "x/cat/2024/a.jpg", "x/dog/2023/a.jpg")
    pairs, [report] = load_pairs("x")
    assert [label for _, label in pairs] == ["cat", "cat", "dog"]
    assert report.startswith("x: x/cat and x/dog are read as classes")
    assert report.endswith("use x/cat")


@pytest.mark.parametrize(
    ("source", "split", "inner_path"),
    [
        ("x", "train", "x/seg_train/seg_train"),
        ("x", "test", "x/seg_test/seg_test"),
        ("x/seg_train", "train", "x/seg_train/seg_train"),
        ("x/seg_test", "test", "x/seg_test/seg_test"),
        ("y", None, "y/archive/pets"),
    ],
)
def test_wrapper_directory_error_suggests_a_loadable_path(source, split, inner_path):
    for directory in ("x/seg_train/seg_train", "x/seg_test/seg_test", "y/archive/pets"):
        write_files(f"{directory}/cat/a.jpg", f"{directory}/dog/a.jpg")
    write_files("x/seg_pred/seg_pred/a.jpg")
    with pytest.raises(HolisticError, match=f"use {inner_path}$"):
        load_pairs(source, split)
    assert load_dataset(inner_path, split)[1] == ["cat", "dog"]


def test_layout_error_suggests_a_label_file():
    write_files("x/train/a.jpg", "x/test/b.jpg", "x/sample_submission.csv", "x/train.csv")
    with pytest.raises(HolisticError, match=r"x/train\.csv contains the labels"):
        load_pairs("x")
    write_files("y/images/a.jpg", "y/labels.csv")
    with pytest.raises(HolisticError, match=r"y/labels\.csv contains the labels"):
        load_pairs("y")


@pytest.mark.parametrize("name", ["x/photos.zip", "x/photos.tar.gz", "x/PHOTOS.7Z"])
def test_archive_raises_or_is_reported(name):
    write_files(name)
    for source in (name, "x"):
        with pytest.raises(HolisticError, match=f"{name} is an archive; unpack it"):
            load_pairs(source)
        with collect_reports() as reports:
            assert not list(find_images(source))
        assert list(map(str, reports)) == [f"skipped {name}: an archive; unpack it first"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\ncat/a.jpg,sea\ndog/b.jpg,sky\n"),
        ("_classes.csv", "filename, sea, sky\ncat/a.jpg, 1, 0\ndog/b.jpg, 0, 1\n"),
        (
            "metadata.jsonl",
            '{"file_name": "cat/a.jpg", "label": "sea"}\n'
            '{"label": ["sky"], "file_name": "dog/b.jpg", "size": null}\n',
        ),
    ],
)
def test_metadata_file_overrides_directory_labels(name, text):
    write_files(name, content=text.encode())
    pairs = [("cat/a.jpg", "sea"), ("dog/b.jpg", "sky")]
    assert load_pairs() == (pairs, [])
    write_files("dog/c.jpg", "dog/d.jpg")
    report = "skipped ./dog/c.jpg and 1 more: not listed in the directory's label file"
    assert load_pairs() == (pairs, [report])


@pytest.mark.parametrize("layout", ["per directory", "top level"])
def test_split_directories_partition_metadata_rows(layout):
    table_text = "file_name,label\n"
    for split_directory in ("train", "valid"):
        write_files(f"x/{split_directory}/1.jpg", f"x/{split_directory}/2.jpg")
        table_text += f"{split_directory}/1.jpg,cat\n{split_directory}/2.jpg,dog\n"
        if layout == "per directory":
            write_files(
                f"x/{split_directory}/metadata.csv",
                content=b"file_name,label\n1.jpg,cat\n2.jpg,dog\n",
            )
    if layout == "top level":
        write_files("x/metadata.csv", content=table_text.encode())
    assert has_split("x")
    for split, split_directory in {"train": "train", "test": "valid"}.items():
        assert load_pairs("x", split) == (
            [(f"x/{split_directory}/1.jpg", "cat"), (f"x/{split_directory}/2.jpg", "dog")],
            [],
        )


def test_test_only_metadata_is_not_training_data():
    write_files("x/train/cat/1.jpg", "x/train/dog/1.jpg", "x/test/1.jpg", "x/test/2.jpg")
    write_files("x/test/metadata.csv", content=b"file_name,label\n1.jpg,cat\n2.jpg,dog\n")
    with pytest.raises(HolisticError, match=r"use x/train$"):
        load_pairs("x", "train")


def test_unreadable_metadata_error_suggests_fixing_or_renaming():
    write_files("metadata.csv", content="file_name,by\ncat/a.jpg,José\n".encode("cp1252"))
    with pytest.raises(HolisticError, match=r"save it as UTF-8.*or rename it"):
        load_pairs()


def test_subdirectory_metadata_is_read_only_if_all_have_it():
    write_files("cat/metadata.csv", content=b"file_name,label\na.jpg,sea\n")
    pairs, [report] = load_pairs()
    assert pairs == PETS
    assert "cat/metadata.csv: not read" in report
    write_files("dog/metadata.csv", content=b"file_name,label\nb.jpg,sky\n")
    assert load_pairs(".", "train") == ([("cat/a.jpg", "sea"), ("dog/b.jpg", "sky")], [])


def test_metadata_without_labels_leaves_directories_as_classes():
    write_files("metadata.csv", content=b"file_name,text\ncat/a.jpg,asleep\ndog/b.jpg,awake\n")
    pairs, [report] = load_pairs()
    assert pairs == PETS
    assert "--label-column" in report
    assert load_pairs(label_column="text") == (
        [("cat/a.jpg", "asleep"), ("dog/b.jpg", "awake")],
        [],
    )
    write_files("cat/metadata.csv", content=b"file_name,text\na.jpg,asleep\n")
    with pytest.raises(HolisticError, match="'text'; name one with --label-column"):
        load_pairs("cat")


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("is_valid", "False", "True"),
        ("Is Valid", "0", "1"),
        ("is_valid", "f", "t"),
        ("isHoldout", "N", "Y"),
        ("phase", "train", "val"),
        ("is_train", "TRUE", "FALSE"),
        ("split", "train", "val"),
        ("split", "Training", "Validation"),
        ("split", "train", "dev"),
        ("data set", "train", "test"),
    ],
)
def test_held_out_rows_form_the_test_split(column, train, test):
    write_files("x.jpg")
    text = f"path,label,{column}\ncat/a.jpg,cat,{train}\ndog/b.jpg,dog,{train}\nx.jpg,cat,{test}\n"
    assert load_csv(text, "train") == (PETS, [])
    assert load_csv(text, "test") == ([("x.jpg", "cat")], [])


def test_row_is_held_out_if_any_split_flag_is_set():
    write_files("x.jpg", "y.jpg")
    text = "path,label,is_valid,is_test\ncat/a.jpg,cat,0,0\ndog/b.jpg,dog,0,0\n"
    text += "x.jpg,cat,1,0\ny.jpg,dog,0,1\n"
    assert load_csv(text, "train")[0] == PETS
    assert load_csv(text, "test")[0] == [("y.jpg", "dog")]


def test_unrecognised_split_flags_raise():
    with pytest.raises(HolisticError, match="contains 'falsch', 'wahr'"):
        load_csv("path,label,is_valid\ncat/a.jpg,cat,FALSCH\ndog/b.jpg,dog,WAHR\n", "train")


@pytest.mark.parametrize(("column", "cell"), [("is_valid", "True"), ("set", "garden")])
def test_constant_column_is_not_a_split(column, cell):
    text = f"path,label,{column}\ncat/a.jpg,cat,{cell}\ndog/b.jpg,dog,{cell}\n"
    assert load_csv(text, "train") == (PETS, [])
    assert not has_split("labels.csv")


@pytest.mark.parametrize("separator", " ;,/+")
def test_probable_separator_is_reported_unless_specified(separator):
    write_files("x.jpg")
    text = f'path,tags\ncat/a.jpg,sea\nx.jpg,"sea{separator}sky"\ndog/b.jpg,sky\n'
    pairs, [report] = load_csv(text)
    assert [label for _, label in pairs] == ["sea", f"sea{separator}sky", "sky"]
    assert report.endswith(f"--label-separator '{separator}'")
    pairs, reports = load_csv(text, label_separator=separator)
    assert ([labels for _, labels in pairs], reports) == ([["sea"], ["sea", "sky"], ["sky"]], [])
    assert not load_csv(text, label_separator="|")[1]


@pytest.mark.parametrize("labels", [("living room", "dining room"), ("dog", "hot dog")])
def test_two_word_name_is_one_label(labels):
    pairs, reports = load_csv("path,label\ncat/a.jpg,{}\ndog/b.jpg,{}\n".format(*labels))
    assert (tuple(label for _, label in pairs), reports) == (labels, [])


@pytest.mark.parametrize(
    "template",
    [
        "{name}",
        "{name}.jpg",
        "{name}.JPG",
        "{pet}/{name}",
        "/kaggle/input/pets/{pet}/{name}.jpg",
        "C:\\Users\\me\\{pet}\\{name}.jpg",
        "s3://bucket/{pet}/{name}.jpg?version=1",
        "/data/upload/3/0a1b2c3d-{name}.jpg",
        "/data/local-files/?d=home%2Fme%2F{pet}/{name}.jpg",
    ],
)
def test_listed_path_resolves_to_its_unique_match(template):
    write_files("cat/a.xml")
    rows = [f"{template.format(pet=pet, name=path[4])},{pet}\n" for path, pet in PETS]
    pairs, reports = load_csv("id,class\n" + "".join(rows))
    assert pairs == PETS
    is_external = not template.startswith("{")
    assert ["cat/a.jpg is used" in report for report in reports] == [True] * is_external


def test_images_option_disambiguates_file_names():
    write_files("train/1.jpg", "train/2.jpg", "test/1.jpg", "test/2.jpg", "train/small/1.jpg")
    text = "id,label\n1,cat\n2,dog\n"
    with pytest.raises(HolisticError, match=r"1 may be test/1\.jpg or train/1\.jpg.*--images"):
        load_csv(text)
    assert load_csv(text, images="train") == ([("train/1.jpg", "cat"), ("train/2.jpg", "dog")], [])
    with pytest.raises(HolisticError, match="--images must be a directory"):
        load_csv(text, images="gone")


def test_id_matching_two_extensions_is_reported():
    write_files("x.jpg", "x.png")
    pairs, [report] = load_csv(PET_ROWS + "x,cat\n")
    assert pairs == PETS
    assert "line 4: x may be x.jpg or x.png" in report


def test_minority_of_missing_paths_is_not_searched():
    write_files("rejected/x.jpg")
    pairs, reports = load_csv(PET_ROWS + "x.jpg,cat\n")
    assert (pairs, reports) == (PETS, [f"skipped labels.csv line 4: x.jpg: {MISSING_MESSAGE}"])


def test_paths_resolved_by_search_are_reported_if_others_resolve_directly():
    write_files("other/x.jpg", "other/y.jpg")
    pairs, reports = load_csv(PET_ROWS + "x.jpg,cat\ny.jpg,dog\n")
    assert pairs == [*PETS, ("other/x.jpg", "cat"), ("other/y.jpg", "dog")]
    assert reports == ["x.jpg and 1 more: not found as listed; other/x.jpg is used for x.jpg"]


def test_same_name_in_another_directory_does_not_match():
    with pytest.raises(HolisticError, match="no usable row"):
        load_csv("path,label\ndog/a.jpg,dog\ncat/b.jpg,cat\n")


def test_directory_listing_count_is_independent_of_row_count(monkeypatch):
    write_files(*(f"train/{number}.jpg" for number in range(100)))
    listed_paths = []
    for name in ("listdir", "scandir"):
        original = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda path, original=original: listed_paths.append(path) or original(path)
        )
    pairs, _ = load_csv("id,label\n" + "".join(f"{n},{n % 2}\n" for n in range(100)))
    assert pairs == [(f"train/{n}.jpg", str(n % 2)) for n in range(100)]
    assert len(listed_paths) < 10


def test_search_beyond_the_file_limit_raises(monkeypatch):
    monkeypatch.setattr("holistic_jax.data.path_resolution.MAX_SEARCHED_FILES", 2)
    with pytest.raises(HolisticError, match=r"too many to search.*--images"):
        load_csv("id,label\na,cat\nb,dog\n")
