"""`RFVIClassifier` against a logistic regression and a random forest, on scikit-learn's sets and on penguins."""

import pandas as pd
import typer
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split

from pyro_rfvi.estimators import RFVIClassifier

from . import running


def main(data: running.DataOption = None) -> None:
    """Test on a quarter of each set. The rivals get the same encoding. Penguins need tables/penguins.csv in --data."""
    names = ("iris", "wine", "breast_cancer", "digits")
    sets = {name: getattr(datasets, f"load_{name}")(return_X_y=True) for name in names}
    if data:
        penguins = pd.read_csv(data / "tables" / "penguins.csv").dropna(subset="sex")
        sets["penguins' sex"] = penguins.drop(columns="sex"), penguins["sex"]
    rows = {}
    for name, (x, y) in sets.items():
        x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, random_state=0, stratify=y)
        ours = RFVIClassifier(random_state=0).fit(x, y)
        models = {"RFVIClassifier": (ours, x_test)}
        penalties = {"C": [0.01, 0.1, 1, 10, 100]}
        rivals = {
            "logistic regression": GridSearchCV(LogisticRegression(max_iter=1000), penalties, scoring="neg_log_loss"),
            "random forest": RandomForestClassifier(500, random_state=0),
        }
        models |= {label: (rival.fit(ours.encode(x), y), ours.encode(x_test)) for label, rival in rivals.items()}
        for label, (model, inputs) in models.items():
            scores = {
                "accuracy": (model.predict(inputs) == y_test).mean(),
                "nll": log_loss(y_test, model.predict_proba(inputs)),
            }
            rows[f"{name}, {label}"] = [scores]
    running.show("Classes", rows, {"accuracy": "Accuracy", "nll": "NLL"})


if __name__ == "__main__":
    typer.run(main)
