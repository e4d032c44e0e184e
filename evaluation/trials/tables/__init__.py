"""Trials of `FlyClassifier` and `FlyRegressor`, through their public methods alone."""
