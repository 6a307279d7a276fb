"""Detection of exact duplicate images, and resolution of their labels."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from holistic_jax.errors import HolisticError, report_input
from holistic_jax.images.reading import ImageSource, get_source_name, hash_source


def compute_content_keys(file_sizes: Mapping[str, int]) -> dict[str, Hashable]:
    """Map each path to a key that is equal for equal content. Hash only files of equal size."""
    size_counts = Counter(file_sizes.values())
    keys: dict[str, Hashable] = {path: path for path in file_sizes}
    for path, size in file_sizes.items():
        if size_counts[size] > 1:
            with suppress(HolisticError):  # an unreadable file is reported when it is decoded
                keys[path] = hash_source(path)
    return keys


def merge_duplicates[Name: str | int](
    images: Sequence[ImageSource], labels: Sequence[Sequence[Name]], keys: Sequence[Hashable]
) -> tuple[list[int], list[list[Name]]]:
    """Return the index of the first image with each key, and its merged labels.

    In single-label data, duplicates with different labels conflict and are all dropped. In
    multi-label data, the first duplicate receives the union of their labels.
    """
    is_multilabel = any(len(set(names)) > 1 for names in labels)
    indices_by_key: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)

    def get_name(index: int) -> str:
        return get_source_name(images[index], index)

    retained: dict[int, list[Name]] = {}
    for indices in indices_by_key.values():
        merged = list(dict.fromkeys(label for index in indices for label in labels[index]))
        if len(merged) > 1 and not is_multilabel:
            for index in indices:
                other = next(other for other in indices if labels[other][0] != labels[index][0])
                conflict = f"its duplicate {get_name(other)} is labelled '{labels[other][0]}'"
                reason = f"conflict: labelled '{labels[index][0]}', but {conflict}"
                report_input(get_name(index), reason)
            continue
        first, *copies = indices
        retained[first] = merged
        for index in copies:
            has_new_labels = not set(labels[index]) <= set(labels[first])
            outcome = "which also receives its labels" if has_new_labels else "which is used once"
            report_input(get_name(index), f"duplicate of {get_name(first)}, {outcome}")
    return list(retained), list(retained.values())
