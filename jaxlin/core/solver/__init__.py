"""The solver: preconditioned L-BFGS, an augmented Lagrangian for non-smooth losses, and the duality gap."""
