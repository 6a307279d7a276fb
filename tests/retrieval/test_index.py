"""Search results against brute force, updates, failure recovery and the command line."""

import csv
import io
import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import logsumexp
from scipy.stats import entropy, norm
from sklearn.base import clone

from holistic_jax import ContextModel, HolisticError, HolisticWarning, Index, collect_reports
from holistic_jax.features import stream
from holistic_jax.features.stream import load_image, map_patches
from holistic_jax.retrieval import index_file, updating
from holistic_jax.retrieval.similarity import (
    iter_ranked_indices,
    refine_top_log_probability,
    similarities,
)
from holistic_jax.retrieval.updating import Changes
from holistic_jax.retrieval.visual import build_mixture_function, visual_similarities

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")
IMAGE_COUNT = 12


def save_bmp(pixels, path):
    """Save as BMP, so that all files have the same size."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "BMP")


def execute_sql(statement, path="x.index"):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def get_paths(hits):
    return [hit.path for hit in hits]


# Search


@pytest.mark.parametrize(("space", "field"), [("context", "log_cmn"), ("semantic", "log_smn")])
def test_multinomial_hits_match_full_sort(tiny_model, image_paths, unindexed_images, space, field):
    pipeline = tiny_model.pipeline_
    index = Index(
        "x.index", replace(pipeline, recipe=pipeline.recipe.replace_settings(vectors=False))
    )
    index.update("photos")
    query, stored = (
        getattr(tiny_model.describe(images), field)
        for images in (unindexed_images[:1], image_paths)
    )
    expected = similarities(query, stored, "overlap")[0]
    hits = index.search(unindexed_images[0], k=5, space=space)
    top_rows = np.argsort(-expected)[:5]
    assert get_paths(hits) == [image_paths[row] for row in top_rows]
    np.testing.assert_allclose([hit.score for hit in hits], expected[top_rows], atol=1e-5)
    assert (
        list(hits[0].concepts) == tiny_model.classes_[np.argsort(-stored[top_rows[0]])[:3]].tolist()
    )


@pytest.mark.parametrize("space", ["context", "semantic"])
def test_indexed_image_is_its_own_top_hit(index, image_paths, space):
    results = index.search_each(image_paths, k=1, space=space)
    assert [result.hits[0].path for result in results] == image_paths


def test_hcm_recipe_ranks_by_kl_divergence(tiny_hcm, image_paths):
    index = Index("x.index", tiny_hcm)
    index.update(image_paths)
    smns = tiny_hcm.smn(image_paths)
    expected = dict(zip(image_paths, -entropy(smns[3], smns, axis=1), strict=True))
    hits = index.search(image_paths[3], k=IMAGE_COUNT, space="semantic")
    assert hits[0].path == image_paths[3]
    assert {hit.path: hit.score for hit in hits} == pytest.approx(expected, abs=1e-5)


def test_concepts_rank_by_joint_probability(index, tiny_model, image_paths):
    log_cmn = tiny_model.describe(image_paths).log_cmn
    log_joint = log_cmn[:, [0, 2]].sum(1)
    hits = index.search(concepts=["farm", "city"], k=IMAGE_COUNT)
    assert get_paths(hits) == [image_paths[row] for row in np.argsort(-log_joint)]
    assert index.search(concepts="coast", k=1)[0].path == image_paths[log_cmn[:, 1].argmax()]


@pytest.mark.parametrize("space", ["context", "visual"])
def test_concept_filter_preserves_hit_order(index, tiny_model, image_paths, space):
    index.update("photos", visual=True)
    cmns = dict(zip(image_paths, tiny_model.cmn(image_paths), strict=True))
    matching_paths = {path for path, cmn in cmns.items() if cmn[4] >= max(cmn.max() / 4, 1 / 6)}
    assert 0 < len(matching_paths) < IMAGE_COUNT
    all_hits = index.search(image_paths[0], k=IMAGE_COUNT, space=space)
    filtered_hits = index.search(image_paths[0], concepts="mountain", k=IMAGE_COUNT, space=space)
    assert filtered_hits == [hit for hit in all_hits if hit.path in matching_paths]
    with pytest.warns(HolisticWarning, match="no indexed image matches"):
        assert index.search(image_paths[0], concepts=tiny_model.classes_, space=space) == []


def test_visual_similarity_is_the_mean_log_likelihood(tiny_model, unindexed_images):
    pipeline = tiny_model.pipeline_
    ((_, mixture),) = map_patches(
        build_mixture_function(pipeline), pipeline.extractor, unindexed_images[1:2], ""
    )
    patches = pipeline.extractor([load_image(pipeline.extractor, unindexed_images[0]).pixels])
    x = np.asarray(pipeline.layers.appearance.whitening(patches))[np.asarray(patches.valid)]
    means, variances = np.split(mixture[:, 1:], 2, axis=1)
    log_joint = mixture[:, 0] + norm.logpdf(x[:, None], means, np.sqrt(variances)).sum(2)
    with collect_reports():
        scores = visual_similarities(
            pipeline, [unindexed_images[0], "no.jpg"], ["no.jpg", unindexed_images[1]]
        )
    np.testing.assert_allclose(
        scores, [[np.nan, logsumexp(log_joint, 1).mean()], [np.nan] * 2], 1e-4
    )


def test_mixtures_are_stored_only_after_visual_update(
    index, tiny_model, image_paths, unindexed_images
):
    assert execute_sql("SELECT count(*) FROM mixtures") == [(0,)]
    with pytest.raises(HolisticError, match="--visual"):
        index.search(image_paths[0], space="visual")
    index.update("photos/city", visual=True)
    with pytest.warns(HolisticWarning, match="10 images were indexed without"):
        assert get_paths(index.search(image_paths[0], space="visual")) == image_paths[:2]
    index.update("photos")
    expected = visual_similarities(tiny_model.pipeline_, unindexed_images[:1], image_paths)[0]
    hits = index.search(unindexed_images[0], k=IMAGE_COUNT, space="visual")
    assert get_paths(hits) == [image_paths[row] for row in np.argsort(-expected)]


@given(st.lists(st.integers(0, 3), max_size=40), st.integers(1, 50))
def test_partial_sorting_equals_a_stable_full_sort(values, k):
    expected = sorted(range(len(values)), key=lambda index: -values[index])
    assert list(iter_ranked_indices(np.array(values, np.float32), k)) == expected


def test_refined_log_probabilities_do_not_tie():
    log_probs = np.asarray(jax.nn.log_softmax(np.array([[0, -20], [0, -30]], np.float32)))
    assert log_probs[0, 0] == log_probs[1, 0]
    np.testing.assert_allclose(
        [refine_top_log_probability(row)[0] for row in log_probs], -np.exp([-20, -30]), 1e-5
    )


def test_tie_order_is_independent_of_paths(index, tiny_model, image_paths):
    other_index = Index("y.index", tiny_model)
    other_index.update(
        [
            shutil.copy(path, f"{IMAGE_COUNT - number}.bmp")
            for number, path in enumerate(image_paths)
        ][::-1]
    )
    orders = []
    for path in ("x.index", "y.index"):
        execute_sql(
            "UPDATE descriptions SET log_cmn = (SELECT min(log_cmn) FROM descriptions)", path
        )
        orders.append(get_paths(Index(path).search(concepts="city", k=IMAGE_COUNT)))
    assert orders[0] not in (image_paths, image_paths[::-1])
    assert [image_paths[IMAGE_COUNT - int(Path(path).stem)] for path in orders[1]] == orders[0]


def test_large_k_returns_each_image_once(tiny_model, image_paths):
    index = Index("x.index", tiny_model)
    assert index.search(image_paths[0]) == []
    shutil.copy(image_paths[0], "copy.bmp")
    index.update([image_paths[0], "copy.bmp", image_paths[1], f"./{image_paths[1]}"])
    assert sorted(get_paths(index.search(image_paths[0], k=10**30))) == [
        "copy.bmp",
        *image_paths[:2],
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"concepts": "city", "k": 0}, "at least 1"),
        ({"concepts": "moon"}, "'moon'.*city, coast, farm, lake, mountain, park"),
        ({"concepts": "Lakes"}, "no concept 'Lakes'; did you mean 'lake'[?]$"),
        ({"concepts": "city", "space": "outer"}, "context, semantic or visual"),
        ({"photo": "no.jpg"}, "no.jpg: no such file"),
        ({}, "nothing to search for"),
    ],
)
def test_invalid_query_raises(index, query, message):
    with pytest.raises(HolisticError, match=message):
        index.search(**query)


def test_search_each_flags_skipped_and_unfamiliar_queries(index, image_paths):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with collect_reports() as reports:
        missing, unfamiliar, familiar = index.search_each(["no.jpg", noise, image_paths[0]], k=3)
    assert (missing.skipped, missing.hits) == (True, [])
    assert (unfamiliar.unfamiliar, len(unfamiliar.hits)) == (True, 3)
    assert familiar.hits == index.search(image_paths[0], k=3)
    assert [(report.source, report.skipped) for report in reports[:2]] == [
        ("no.jpg", True),
        ("image 1", False),
    ]


# Updates


def test_update_decodes_only_new_content(
    index, tiny_model, image_paths, unindexed_images, decoded_sources
):
    before = os.stat(image_paths[0])
    save_bmp(unindexed_images[5], image_paths[0])  # the same path, size and mtime
    os.utime(image_paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.path.getsize(image_paths[0]) == before.st_size
    save_bmp(unindexed_images[6], "photos/new.bmp")
    os.utime(image_paths[1])
    os.rename(image_paths[2], "photos/renamed.bmp")
    shutil.rmtree("photos/farm")
    os.remove(image_paths[6])
    os.remove(image_paths[7])
    assert index.update("photos") == Changes(added=2, changed=1, unchanged=6, removed=5)
    assert sorted(map(os.fspath, decoded_sources)) == [image_paths[0], "photos/new.bmp"]
    fresh = Index("fresh.index", tiny_model)
    fresh.update("photos")
    assert index.search(unindexed_images[0], k=IMAGE_COUNT) == fresh.search(
        unindexed_images[0], k=IMAGE_COUNT
    )
    assert execute_sql("SELECT count(*) FROM descriptions") == [(9,)]


def test_unchanged_files_are_not_read(index, monkeypatch):
    monkeypatch.setattr("holistic_jax.retrieval.directories.hash_source", pytest.fail)
    assert index.update(["photos/", "photos/city"]) == Changes(unchanged=IMAGE_COUNT)


def test_update_of_files_checks_only_their_directory(index, unindexed_images):
    names = ["more/a.bmp", "more/b.bmp"]
    for pixels, name in zip(unindexed_images, names, strict=False):
        save_bmp(pixels, name)
    assert index.update(names) == Changes(added=2)
    os.remove(names[0])
    assert index.update(names[1:]) == Changes(unchanged=1, removed=1)
    assert len(index) == IMAGE_COUNT + 1


def test_corrupted_image_is_reported_and_dropped(index, image_paths):
    Path(image_paths[0]).write_bytes(b"")
    Path(image_paths[1]).write_bytes(bytes(os.path.getsize(image_paths[1])))
    with collect_reports() as reports:
        assert index.update("photos") == Changes(unchanged=IMAGE_COUNT - 2, removed=2)
    assert [report.source for report in reports] == image_paths[:2]
    assert index.paths() == image_paths[2:]


def test_image_modified_during_read_is_not_stored(index, unindexed_images, monkeypatch):
    def overwrite_and_load(extractor, source):
        Image.fromarray(unindexed_images[1]).save(os.fspath(source), "PNG")
        return load_image(extractor, source)

    save_bmp(unindexed_images[0], "busy.bmp")
    monkeypatch.setattr(stream, "load_image", overwrite_and_load)
    with pytest.warns(HolisticWarning, match="changed while it was read"):
        assert index.update("busy.bmp") == Changes()


@pytest.mark.parametrize("transfer_tree", [shutil.move, shutil.copytree])
def test_index_moved_with_images_resolves_new_paths(
    index, image_paths, decoded_sources, transfer_tree
):
    home = Path.cwd()
    os.chdir(home.parent)
    transfer_tree(home, "there")
    moved = Index("there/x.index")
    assert sorted(get_paths(moved.search(concepts="city", k=IMAGE_COUNT))) == [
        f"there/{path}" for path in image_paths
    ]
    assert moved.update("there/photos") == Changes(unchanged=IMAGE_COUNT)
    assert decoded_sources == []


@pytest.mark.parametrize(
    ("copy_count", "is_unmounted"), [(0, False), (1, False), (IMAGE_COUNT - 1, False), (1, True)]
)
def test_index_moved_alone_ignores_partial_copies(index, image_paths, copy_count, is_unmounted):
    shutil.copytree("photos", "deep/photos")
    for path in image_paths[copy_count:]:
        os.remove(f"deep/{path}")
    if is_unmounted:
        os.rename("photos", "../away")
    assert Index(shutil.move("x.index", "deep")).paths() == image_paths


def test_unmounted_disk_is_reported_despite_new_files(index, image_paths, unindexed_images):
    os.rename("photos", "../away")
    save_bmp(unindexed_images[0], "photos/new.bmp")
    for expected in (Changes(added=1), Changes(unchanged=1)):
        with pytest.warns(HolisticWarning, match=f"all {IMAGE_COUNT} indexed images are missing"):
            assert index.update("photos") == expected


@pytest.mark.parametrize("by_update", [False, True])
def test_removed_path_is_erased_from_file(index, image_paths, monkeypatch, by_update):
    def connect_without_secure_delete(*arguments, original_connect=sqlite3.connect, **options):
        db = original_connect(*arguments, **options)
        db.executescript("PRAGMA secure_delete = OFF")  # as most builds of SQLite have it
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_without_secure_delete)
    os.mkdir("photos/clinic")
    for number in range(300):
        shutil.copy(image_paths[0], f"photos/clinic/{number}.bmp")
    index.update("photos" if by_update else "photos/clinic")
    assert b"clinic" in Path("x.index").read_bytes()
    if by_update:
        shutil.rmtree("photos/clinic")
    assert (index.update("photos").removed if by_update else index.remove("photos/clinic/")) == 300
    assert b"clinic" not in Path("x.index").read_bytes()
    assert sorted(os.listdir()) == ["photos", "x.index"]


def test_unmounted_subdirectories_are_retained(tiny_model, image_paths, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path.endswith(b"/city"))
    os.symlink(os.path.abspath(shutil.move("photos/farm", "../disk")), "photos/farm")
    index = Index("x.index", tiny_model)
    index.update("photos")
    shutil.rmtree("../disk")
    os.remove(image_paths[0])
    os.remove(image_paths[1])
    with collect_reports():
        assert index.update("photos") == Changes(unchanged=IMAGE_COUNT - 4)
    assert index.paths() == image_paths


def test_remove_matches_whole_path_components(index, image_paths):
    index.update(shutil.copy(image_paths[0], "photos/city2.bmp"))
    assert index.remove(["photos/city", image_paths[2]]) == 3
    assert index.paths() == ["photos/city2.bmp", *image_paths[3:]]
    assert all(map(os.path.isfile, image_paths))


# Failures


def test_killed_update_retains_committed_batches(
    tiny_model, image_paths, run_python, decoded_sources
):
    tiny_model.save("m.holistic")
    program = """
        import os, signal, sys
        from holistic_jax.cli import run_command_line
        from holistic_jax.retrieval import index_file, updating

        def kill_in_second_batch(db):
            if db.execute("SELECT count(*) FROM photos").fetchone()[0] > 4:
                db.execute("PRAGMA cache_size = 1")  # spills, and leaves a journal to roll back
                db.execute("INSERT INTO mixtures VALUES (0, zeroblob(1000000))")
                os.kill(os.getpid(), signal.SIGKILL)

        assert run_command_line(["index", "m.holistic", "photos/park", "-o", "y.index"]) == 0
        assert run_command_line(["search", "y.index", "photos/park", "-o", "hits.html"]) == 0
        assert not {"sklearn", "matplotlib", "numpyro"} & set(sys.modules)
        updating.COMMIT_BATCH_SIZE = 4
        index_file.mark_revised = kill_in_second_batch
        run_command_line(["index", "m.holistic", "photos", "-o", "x.index"])
    """
    run_python(program, status=-signal.SIGKILL)
    assert os.path.exists("x.index-journal")
    index = Index("x.index")
    assert len(index.search(concepts="city")) == 4
    assert index.update("photos") == Changes(added=IMAGE_COUNT - 4, unchanged=4)
    assert len(decoded_sources) == IMAGE_COUNT - 4


def test_concurrent_search_sees_committed_batches(tiny_model, image_paths, monkeypatch):
    writer, reader, hit_counts = Index("x.index", tiny_model), Index("x.index"), []
    mark_revised = index_file.mark_revised

    def search_inside_the_transaction(db):
        mark_revised(db)
        hit_counts.append(len(reader.search(concepts="city", k=IMAGE_COUNT)))

    monkeypatch.setattr(index_file, "mark_revised", search_inside_the_transaction)
    monkeypatch.setattr(updating, "COMMIT_BATCH_SIZE", 4)
    writer.update("photos")
    hit_counts.append(len(reader.search(concepts="city", k=IMAGE_COUNT)))
    assert hit_counts == [0, 4, 8, IMAGE_COUNT]


def test_orphaned_entries_do_not_count_towards_k(index):
    ranking = index.search(concepts="city", k=IMAGE_COUNT)
    execute_sql("DELETE FROM photos WHERE CAST(path AS TEXT) NOT LIKE '%/park/%'")
    assert index.search(concepts="city", k=2) == [hit for hit in ranking if "park" in hit.path]


def test_searching_writes_nothing(index, image_paths):
    before = os.stat(".").st_mtime_ns, Path("x.index").read_bytes()
    os.chmod("x.index", 0o444)
    os.chmod(".", 0o555)
    try:
        assert len(Index("x.index").search(image_paths[0], k=3)) == 3
    finally:
        os.chmod(".", 0o755)
    assert (os.stat(".").st_mtime_ns, Path("x.index").read_bytes()) == before


def test_model_mismatch_raises(index, tiny_model, tiny_scenes, image_paths):
    other_model = clone(tiny_model).set_params(random_state=1).fit(*tiny_scenes)
    with pytest.raises(HolisticError, match=r"x\.index belongs to another model.*--replace-model"):
        Index("x.index", other_model)
    np.testing.assert_array_equal(
        Index("x.index").model.cmn(image_paths), tiny_model.cmn(image_paths)
    )
    os.remove("x.index")
    Index("x.index", other_model)
    with pytest.raises(HolisticError, match="another model"):
        index.update("photos")
    with pytest.raises(HolisticError, match="fitted"):
        Index("y.index", ContextModel())


@pytest.mark.parametrize(
    ("corrupt_index", "message"),
    [
        (lambda: execute_sql("PRAGMA user_version = 3"), "format 3.*upgrade"),
        (lambda: os.truncate("x.index", 9000), "truncated or damaged"),
        (lambda: execute_sql("DROP TABLE photos"), "damaged"),
        (lambda: execute_sql("UPDATE descriptions SET log_cmn = x'00'"), "damaged"),
        (lambda: Path("x.index").write_text("my notes"), "not a holistic index"),
        (lambda: os.remove("x.index"), "no such file"),
    ],
)
def test_invalid_index_error_names_path_and_cause(index, corrupt_index, message):
    corrupt_index()
    with pytest.raises(HolisticError, match=rf"^x\.index: .*{message}"):
        Index("x.index").search(concepts="city")


# Commands


def test_index_and_search_from_the_command_line(tiny_model, image_paths, run_cli):
    tiny_model.save("m.holistic")
    summary = run_cli("index", "m.holistic", "photos", "-o", "x.index", "--visual", "--json").out
    assert json.loads(summary) == [{"photos": IMAGE_COUNT, **Changes(added=IMAGE_COUNT)._asdict()}]
    os.remove("m.holistic")
    queries = f"./{image_paths[0]}", image_paths[5]
    output = run_cli("search", "x.index", queries[0], "no.jpg", queries[1], "-k", "2")
    header, *rows = csv.reader(io.StringIO(output.out))
    assert header == ["query", "rank", "path", "score"]
    assert [row[:3] for row in rows] == [
        [query, str(rank), hit.path]
        for query in queries
        for rank, hit in enumerate(Index("x.index").search(query, k=2), start=1)
    ]
    assert "skipped no.jpg" in output.err
    visual = run_cli("search", "x.index", image_paths[3], "--space", "visual", "--json").out
    assert json.loads(visual)[0]["path"] == image_paths[3]
    run_cli("search", "x.index", "--concept", "city", "--concept", "park", "-o", "hits.json")
    assert [row["query"] for row in json.loads(Path("hits.json").read_text())] == ["city|park"] * 10
    repeat_arguments = "search", "x.index", "--concept", "lake", "-o", "hits.json"
    assert "--force" in run_cli(*repeat_arguments, status=1).err
    run_cli(*repeat_arguments, "--force")
    assert json.loads(Path("hits.json").read_text())[0]["query"] == "lake"
    assert "no usable image" in run_cli("search", "x.index", "no.jpg", status=1).err
    assert "-k" in run_cli("search", "x.index", image_paths[0], "-k", "0", status=2).err


def test_missing_directory_fails_without_changes(index, tiny_model, run_cli):
    tiny_model.save("m.holistic")
    os.rename("photos", "away")
    failure = run_cli("index", "m.holistic", "photos", "-o", "x.index", status=1)
    assert f"still holds {IMAGE_COUNT}" in failure.err
    assert "no longer exist" in run_cli("search", "x.index", "--concept", "city").err
    run_cli("index", "m.holistic", "photos", "-o", "new.index", status=1)
    assert not os.path.exists("new.index")


def test_no_input_or_other_file_is_overwritten(index, tiny_model, image_paths, run_cli):
    tiny_model.save("m.holistic")
    Path("page.html").write_text("<p>mine</p>")
    Path("byte").write_text("x")  # SQLite takes a file of one byte for an empty database
    execute_sql("CREATE TABLE mine (x)", "mine.db")
    other_files = ["m.holistic", image_paths[0], "page.html", "byte", "mine.db"]
    before = [Path(name).read_bytes() for name in [*other_files, "x.index"]]
    for name in other_files:
        run_cli("index", "m.holistic", "photos", "-o", name, status=1)
        with pytest.raises(HolisticError, match="not an index"):
            Index(name, tiny_model)
    for name in [*other_files, "x.index"]:
        run_cli(
            "search",
            "x.index",
            image_paths[0],
            "-o",
            name,
            *["--force"] * (name != "byte"),
            status=1,
        )
    assert [Path(name).read_bytes() for name in [*other_files, "x.index"]] == before


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = set(), set(), []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images.append(dict(attributes))

    def handle_data(self, data):
        self.texts.add(data)


def test_names_are_escaped_in_sql_and_html(tiny_model, tiny_scenes, image_paths, run_cli):
    images, labels = tiny_scenes
    model = clone(tiny_model).fit(images, [f"<u>{label}é" for label in labels])
    names = ['<i>"x.bmp', "');DROP TABLE photos;--.bmp", "猫 {{1}}.bmp"]
    for path, name in zip(image_paths, names, strict=False):
        os.rename(path, name)
    Index("a?b#c%.index", model).update(names)
    for _ in range(2):  # an earlier sheet may be replaced
        run_cli("search", "a?b#c%.index", names[0], "-o", "hits.html")
    page = ParsedPage("hits.html")
    assert not page.tags & {"i", "u"}
    assert {*names, "<u>cityé"} <= page.texts
    assert sorted(image["alt"] for image in page.images) == sorted([names[0], *names])
    assert all(image["src"].startswith("data:image/jpeg") for image in page.images)
    run_cli("search", "a?b#c%.index", "--concept", "<u>citye\u0301", "-o", "hits.html")
    assert len(ParsedPage("hits.html").images) == 3


def test_non_utf8_path_is_searchable(index, unindexed_images):
    name = os.fsdecode(b"photos/caf\xe9.bmp")
    save_bmp(unindexed_images[0], name)
    assert index.update("photos").added == 1
    assert name in get_paths(index.search(name, k=IMAGE_COUNT + 1))
