from .base import Context, Points


class Batch(Context):
    """The training batch itself, at no further cost. Gradients reach the backbone."""

    recordable = stackable = True
    has_inputs = True

    def points(self, batch: Points, new: Points | None) -> Points:
        return batch
