"""Runs the eta x lam grid search that the classic CIFAR-10 baseline omits. The default grid depends on the data."""

from jaxlin.experiment import Experiment, main


def sweep_eta_lam(experiment: Experiment) -> None:
    experiment.run()


if __name__ == "__main__":
    main(sweep_eta_lam, "sweep")
