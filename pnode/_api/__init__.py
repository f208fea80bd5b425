"""The public entry points, and the drivers that turn their arguments into a `Problem`."""
