"""The ports' implementations: a folder for each store, and the parts that they share."""
