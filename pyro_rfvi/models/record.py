from collections import OrderedDict
from typing import Any, NoReturn


class Record(dict[str, Any]):
    """What a run used. Changing it would change nothing in the model, so that raises."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            'recipe is a read-only record. For "evidence" use calibrate(data, discriminant=True), for "input_shape" '
            'and "columns" use expect_inputs(input_shape=, columns=), and keep notes of your own in metadata.'
        )

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # which torch.load(weights_only=True) can build
