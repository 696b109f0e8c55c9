"""Compares the validation accuracy of the multiclass SVM and softmax along their regularization paths."""

from jaxlin.experiment import Experiment, main


def compare_losses(experiment: Experiment) -> None:
    curves = {}
    for loss in ("hinge", "softmax"):
        trials = experiment.run(loss, loss=loss).trials
        curves[loss] = [trial.lam for trial in trials], [trial.validation_accuracy for trial in trials]
    axis_labels = "lam (L2 strength)", "validation accuracy"
    experiment.draw_curves("svm_vs_softmax.png", "SVM against softmax", curves, axis_labels, "x", "o-")


if __name__ == "__main__":
    main(compare_losses, "solve")
