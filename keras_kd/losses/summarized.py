"""The base of the losses that keep less of the teacher than its map."""

from keras_kd.common.types import Shape, Tensor, Tree
from keras_kd.losses import maps
from keras_kd.losses.base import DistillationLoss


class SummarizedMapLoss(DistillationLoss):
    """Pools the larger of two maps, and then compares what `digest` makes of the teacher's."""

    _student_shape: Shape = ()

    def build(self, student_shape: Shape) -> None:
        self._student_shape = tuple(student_shape)

    def digest(self, teacher: Tensor) -> Tree:
        """What the loss needs of the teacher's map. Its middle axes stay the map's positions."""
        raise NotImplementedError

    def summarize(self, teacher: Tensor) -> Tree:
        maps.check_positions(self.name, teacher.shape)
        # A map that may be the larger one has to be pooled first.
        sizes = list(zip(teacher.shape[1:-1], self._student_shape[1:-1], strict=False))
        fits = sizes and all(own and students and own <= students for own, students in sizes)
        return self.digest(teacher) if fits else {"map": teacher}

    def at_one_size(self, student: Tensor, summary: Tree) -> tuple[Tensor, Tree]:
        """The student's map and the teacher's digest, with the same positions."""
        teacher = next(iter(summary.values())) if isinstance(summary, dict) else summary
        maps.check_ranks(self.name, teacher.shape, student.shape)
        if isinstance(summary, dict) and "map" in summary:
            student, teacher = maps.pool_larger(student, teacher)
            return student, self.digest(teacher)
        return maps.mean_pool_to(student, maps.sizes_of(teacher)), summary
