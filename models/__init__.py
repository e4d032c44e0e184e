"""The papers' networks and settings, assembled from the package's parts."""
