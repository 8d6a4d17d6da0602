"""Models as single files that hold no code."""

from .atomic import PathLike
from .model_file import read_model, write_model
from .models import Networks, name_among
