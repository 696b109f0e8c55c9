"""Plots accuracy against time for a linear classifier on pixels, HOG and increasing numbers of learned patches.

--filters is the largest number of patches.
"""

from jaxlin.experiment import Experiment, main

FILTER_COUNT_DIVISORS = (16, 4, 1)


def compare_feature_maps(experiment: Experiment) -> None:
    filter_counts = sorted({max(1, experiment.options["filters"] // divisor) for divisor in FILTER_COUNT_DIVISORS})
    split = "test" if experiment.data.test else "validation"
    points: dict[str, dict[str, tuple[float, float]]] = {}
    for features, filters in [("pixels", None), ("hog", None), *(("patches", count) for count in filter_counts)]:
        run_name = f"{features}-{filters}" if filters else features
        summary = experiment.run(run_name, features=features, filters=filters).summary
        point_label = f"{filters} patches" if filters else {"hog": "HOG"}.get(features, features)
        points.setdefault(features, {})[point_label] = summary["seconds"], summary[f"{split}_accuracy"]
    axis_labels = "seconds for the features, choosing lam and the fit", f"{split} accuracy"
    experiment.draw_points(
        "better_features.png", "Better features for a linear classifier", points.values(), axis_labels
    )


if __name__ == "__main__":
    main(compare_feature_maps, "solve", data="cifar10", loss="softmax", features="patches", filters=2048)
