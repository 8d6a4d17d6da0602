"""R-FVI's statistics of the training trajectory."""

from .normal import TrajectoryNormal
from .prototypes import Prototypes
from .recorder import Trajectory
