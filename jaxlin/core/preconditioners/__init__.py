"""Hessian approximations that precondition L-BFGS, and the schedule on which they are recomputed."""
