"""What `predict` returns: one class for each kind of target."""

from .base import HeldOutScores, Prediction
from .classes import Classification, ClassPrediction, LabelPrediction
from .values import CountPrediction, RealPrediction, ValuePrediction
