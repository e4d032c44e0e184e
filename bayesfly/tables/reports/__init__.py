"""What an estimator says about itself: why it answered as it did, and how it has fared."""
