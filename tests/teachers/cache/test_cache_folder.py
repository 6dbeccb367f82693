"""The cache's folder serves later runs, and survives what happens to files."""

import errno
import shutil

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    assert_close,
    finish,
    mlp,
    normal,
    start,
    text_model,
    texts,
    trained,
)

X = normal(20, 6)


class TestFolder:
    @pytest.fixture(autouse=True)
    def first_run(self, tmp_path):
        self.folder = tmp_path / "cache"
        self.expected = self.run().get_weights()
        (self.file,) = self.folder.glob("v1/*/*.npz")

    def run(self, teacher=None, batch=6):
        data = tf.data.Dataset.from_tensor_slices(X).batch(batch)
        return trained(teacher or mlp(1), mlp(2), data, epochs=1, teacher_cache=self.folder)

    def test_a_later_run_reuses_it(self):
        distiller = self.run()
        assert distiller.teacher_cache.misses == 0
        assert_close(distiller.get_weights(), self.expected)
        assert self.run(batch=7).teacher_cache.misses == 0

    @pytest.mark.slow
    def test_two_other_processes_use_it_at_once(self):
        script = (
            "from helpers import *; import sys; keras.layers.Dense(1);"
            "d = compiled(mlp(1), mlp(2), teacher_cache=sys.argv[1]);"
            "fit(d, normal(30, 6)); print('hits', d.teacher_cache.hits)"
        )
        for process in [start("-c", script, self.folder) for _ in "ab"]:
            assert finish(process).split("hits ")[-1].strip() in ("20", "30")
        distiller = trained(mlp(1), mlp(2), normal(30, 6), teacher_cache=self.folder)
        assert distiller.teacher_cache.misses == 0

    @pytest.mark.parametrize("other", [lambda: mlp(3), lambda: mlp(1, activation="tanh")])
    def test_another_teacher_gets_nothing_from_it(self, other):
        assert self.run(other()).teacher_cache.hits == 0
        assert self.run().teacher_cache.misses == 0

    def test_another_vocabulary_is_another_teacher(self):
        def hits(vocabulary):
            models = text_model(1, 9, vocabulary), text_model(2, 9)
            distiller = trained(*models, texts(), epochs=1, teacher_cache=self.folder)
            return distiller.teacher_cache.hits

        assert [hits(list(words)) for words in ("abcd", "dcba", "abcd")] == [0, 0, 20]

    @pytest.mark.parametrize("damage", ["cut short", "one bit", "another teacher's"])
    def test_a_damaged_file_is_skipped(self, damage):
        content = bytearray(self.file.read_bytes())
        content[len(content) // 2] ^= 1
        self.file.write_bytes(content[:200] if damage == "cut short" else content)
        if damage == "another teacher's":
            self.run(mlp(3))
            (foreign,) = set(self.folder.glob("v1/*/*.npz")) - {self.file}
            shutil.copy(foreign, self.file)
        with pytest.warns(UserWarning, match="damaged cache file"):
            distiller = self.run()
        assert distiller.teacher_cache.hits == 0
        assert_close(distiller.get_weights(), self.expected)

    @pytest.mark.filterwarnings("error:Skipping the damaged")
    def test_what_a_kill_left_is_ignored(self):
        self.file.with_name("killed.partial").write_bytes(self.file.read_bytes()[:200])
        assert self.run().teacher_cache.misses == 0

    def test_a_full_disk_loses_nothing(self, monkeypatch):
        def no_space(file, **_):
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(np, "savez", no_space)
        with pytest.warns(UserWarning, match="No space left"):
            distiller = trained(mlp(1), mlp(2), normal(30, 6), teacher_cache=self.folder)
        assert distiller.teacher_cache.misses == 10
        assert list(self.file.parent.iterdir()) == [self.file]

    def test_a_file_in_place_of_the_folder_is_refused(self):
        with pytest.raises(ValueError, match="`teacher_cache` must be a folder"):
            trained(mlp(1), mlp(2), X, teacher_cache=self.file)
