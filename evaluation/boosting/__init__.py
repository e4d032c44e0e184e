"""The adaptive head beside gradient boosting that is refitted after every batch of labels."""
