"""The rule for dropping missing images, against a reference model of the file system."""

import os
import shutil
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from PIL import Image

from holistic_jax import Index, collect_reports

DIRECTORIES = st.sampled_from(["a", "b"])
CHOICES = st.integers(0, 5)


class IndexStateMachine(RuleBasedStateMachine):
    """Each file has an id, which a move preserves and a copy does not."""

    def __init__(self, template_index, originals):
        super().__init__()
        os.chdir(mkdtemp(dir=template_index.parent))
        self.index = Index(shutil.copy(template_index, "x.index"))
        self.originals, self.id_counter = originals, count()
        self.file_ids = {}  # the id of each existing path
        self.unmounted_disks = {directory: [] for directory in "ab"}
        self.groups = []  # (directory, {path: id}) for each row of `folders`
        for directory in "ab":
            os.mkdir(directory)
            for choice in range(3):
                self.add_image(directory, choice)
            self.update_index(directory)

    def list_paths(self, directory):
        return sorted(path for path in self.file_ids if path.startswith(directory))

    def allocate_path(self, directory):
        return f"{directory}/{['', 'inner/'][(number := next(self.id_counter)) % 2]}{number}.bmp"

    @rule(directory=DIRECTORIES, choice=CHOICES)
    def add_image(self, directory, choice):
        """Copy one of the originals, preserving its mtime."""
        Path(path := self.allocate_path(directory)).parent.mkdir(exist_ok=True)
        shutil.copy2(self.originals[choice % len(self.originals)], path)
        self.file_ids[path] = next(self.id_counter)

    @rule(directory=DIRECTORIES, choice=CHOICES)
    def delete_images(self, directory, choice):
        for path in self.list_paths(directory)[choice % 3 :: 3]:
            os.rename(path, f"deleted-{self.file_ids.pop(path)}")  # no later file gets its inode

    @rule(directory=DIRECTORIES, target_directory=DIRECTORIES, moves_all=st.booleans())
    def move_images(self, directory, target_directory, moves_all):
        for path in self.list_paths(directory)[: None if moves_all else 1]:
            Path(target_path := self.allocate_path(target_directory)).parent.mkdir(exist_ok=True)
            os.rename(path, target_path)
            self.file_ids[target_path] = self.file_ids.pop(path)

    @rule(directory=DIRECTORIES, remounts=st.booleans())
    def change_disk(self, directory, remounts):
        """Unmount the disk, and if `remounts`, mount the least recently used one."""
        disk_ids = {path: self.file_ids.pop(path) for path in self.list_paths(directory)}
        self.unmounted_disks[directory].append(
            (shutil.move(directory, f"unmounted-{next(self.id_counter)}"), disk_ids)
        )
        if remounts:
            parked_path, disk_ids = self.unmounted_disks[directory].pop(0)
            os.rename(parked_path, directory)
            self.file_ids |= disk_ids
        else:
            os.mkdir(directory)

    @rule(directory=DIRECTORIES)
    def remove_directory(self, directory):
        removed_groups = [group for group in self.groups if group[0] == directory]
        assert self.index.remove(directory) == sum(len(ids) for _, ids in removed_groups)
        self.groups = [group for group in self.groups if group[0] != directory]
        assert f"{os.getcwd()}/{directory}".encode() not in Path("x.index").read_bytes()

    @rule(directory=DIRECTORIES)
    def update_index(self, directory):
        listed = {path: self.file_ids[path] for path in self.list_paths(directory)}
        present_groups = [ids for _, ids in self.groups if ids.keys() & listed.keys()]
        for _, ids in self.groups:
            is_present = bool(ids.keys() & listed.keys())
            for path in ids.keys() - self.file_ids.keys():
                if is_present or ids[path] in listed.values():
                    del ids[path]
        if not present_groups:
            self.groups.append((directory, {}))
        target_group = present_groups[0] if present_groups else self.groups[-1][1]
        target_group |= {path: listed[path] for path in listed.keys() - self.get_expected_paths()}
        missing = [
            ids
            for root, ids in self.groups
            if root == directory and ids and not ids.keys() & listed.keys()
        ]
        with collect_reports() as reports:
            self.index.update(directory)
        assert {path for path in self.index.paths() if path[0] in "ab"} == self.get_expected_paths()
        assert ["unmounted" in report.reason for report in reports] == [True] * len(missing)

    def get_expected_paths(self):
        return {path for _, ids in self.groups for path in ids}


def test_missing_images_are_dropped_only_if_deleted_or_moved(
    tiny_model, tiny_unseen, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    originals = [tmp_path / f"{number}.bmp" for number in range(2)]
    for path, pixels in zip(originals, tiny_unseen[0], strict=False):
        Image.fromarray(pixels).save(path)
    Index("template.index", tiny_model).update(originals)  # so that no step decodes an image
    run_state_machine_as_test(
        lambda: IndexStateMachine(tmp_path / "template.index", originals),
        settings=settings(max_examples=12, stateful_step_count=30),
    )
