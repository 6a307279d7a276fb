"""Write the HTML contact sheets of a sorted directory and of an audit."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from holistic_jax.data.sort_manifest import REVIEW_DIRECTORY, ManifestEntry
from holistic_jax.html import encode_thumbnail_url, write_page
from holistic_jax.images.reading import ImageSource
from holistic_jax.parallel.threads import map_in_threads
from holistic_jax.storage.inputs import FilePath
lazy from holistic_jax.curation.auditing import LabelIssue

MAX_SHEET_IMAGES = 600  # about 10 MB of thumbnails


def write_sorting_sheet(
    path: FilePath, root: str, entries: Iterable[ManifestEntry], summary: str
) -> None:
    """Show the images to review, then those of each class, in ascending order of probability."""
    groups: defaultdict[tuple[str, str], list[ManifestEntry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.probability):
        groups[entry.status, entry.directory].append(entry)
    max_cards = max(1, MAX_SHEET_IMAGES // max(1, len(groups)))

    def build_card(entry: ManifestEntry) -> tuple[ManifestEntry, str, str]:
        return entry, os.fsdecode(entry.name), encode_thumbnail_url(entry.get_path(root))

    sections = (
        (key, len(groups[key]), list(map_in_threads(build_card, groups[key][:max_cards])))
        for key in sorted(groups, key=lambda key: (key[1] != REVIEW_DIRECTORY, key))
    )
    write_page("sorting.html", path, root=root, summary=summary, sections=sections)


def write_audit_sheet(
    path: FilePath, issues: Sequence[LabelIssue], images: Sequence[ImageSource], title: str
) -> None:
    """Show the first `issues` of each problem, with each duplicate beside its original."""

    def build_card(issue: LabelIssue) -> tuple[LabelIssue, list[str]]:
        indices = (index for index in (issue.position, issue.other_position) if index is not None)
        return issue, [encode_thumbnail_url(images[index]) for index in indices]

    sections = {}
    for section, problem in ("label_errors", "label"), ("duplicates", "copy"):
        matches = [issue for issue in issues if issue.problem == problem]
        cards = list(map_in_threads(build_card, matches[: MAX_SHEET_IMAGES // 2]))
        sections[section] = len(matches), cards
    write_page("audit.html", path, title=title, image_count=len(images), **sections)
